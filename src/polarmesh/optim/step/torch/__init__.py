"""The executor that runs a rule's stages as torch operations, on any device."""
