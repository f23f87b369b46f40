"""A recording as CSV or as a trace, written piece by piece."""
