"""NVIDIA's libraries, opened at first use and never bundled. Nothing here imports torch."""
