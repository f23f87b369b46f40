"""Hardware sampling, its recordings and their reports. Nothing here imports torch.

`sampling` polls the sensors of `sources` and writes a `recording`. `loading` opens that, or a YAML
file through `hws`. `summary` gets its figures from `analysis`, and `report` presents them.
"""
