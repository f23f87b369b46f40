"""The private torch names that the benchmarks use."""

from torch.optim._muon import _zeropower_via_newtonschulz as torch_newton_schulz

__all__ = ["torch_newton_schulz"]
