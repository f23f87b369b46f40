"""`bench ortho` and `bench step`: polarmesh and its peers, timed alternately in one run."""
