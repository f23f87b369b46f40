"""Checks of the parameters: when a group is added, and before each step."""
