"""Keeps state and gradients in host memory, and streams them through the device."""
