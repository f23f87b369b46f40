"""Decides from a model's modules which rule each parameter gets, and how it is cut."""
