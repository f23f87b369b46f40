"""The executor for parameters that ranks share."""
