"""Chooses how to run a schedule, for a shape, a device and a precision."""
