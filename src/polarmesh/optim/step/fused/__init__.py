"""The executor that runs a rule's Triton form, as CUDA graphs."""
