"""The GPT that `polarmesh train` runs. This file and `settings` load without torch."""
