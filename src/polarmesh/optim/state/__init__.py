"""What the optimizer keeps for each parameter: its description, its tensors, and saving them."""
