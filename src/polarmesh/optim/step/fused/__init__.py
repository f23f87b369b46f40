"""The executor that runs a rule's Triton form. Importing its modules imports Triton."""
