"""The passes over a device's tensors around the executors: measure, decide, pack and unpack."""
