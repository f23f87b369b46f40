"""A recording and its figures as tables and as a page."""
