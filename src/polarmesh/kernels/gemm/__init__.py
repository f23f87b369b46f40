"""The matrix product, one launch for each."""
