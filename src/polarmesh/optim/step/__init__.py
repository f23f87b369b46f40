"""The optimizer's step. Start reading at `run.py`."""
