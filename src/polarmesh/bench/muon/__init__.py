"""`bench ortho` and `bench step`: polarmesh and its peers, timed in turns in one run."""
