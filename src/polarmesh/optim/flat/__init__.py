"""Steps the parameters that DeepSpeed ZeRO or FSDP1 has cut into flat ranges.

The user's optimizer keeps the groups that the library sees. A *bridge* gives *inner* optimizers a
`FlatShard` for each parameter, which views the library's memory, and they take the steps.
"""
