"""Imports timm, with or without torchvision."""

import importlib.util
import sys
from unittest import mock

import pytest
import torch


def import_timm():
    """timm's models do not use torchvision, which cannot be installed beside every torch."""
    if "timm" in sys.modules or importlib.util.find_spec("torchvision"):
        return pytest.importorskip("timm")
    parts = ["", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets"]
    stand_in = mock.MagicMock(FrozenBatchNorm2d=type("FrozenBatchNorm2d", (torch.nn.Module,), {}))
    sys.modules.update({f"torchvision{part}": stand_in for part in parts})
    try:
        return pytest.importorskip("timm")
    finally:
        for part in parts:
            del sys.modules[f"torchvision{part}"]
