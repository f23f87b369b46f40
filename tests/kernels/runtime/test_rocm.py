import collections
from unittest import mock

import pytest
import torch

from polarmesh.kernels.runtime import graphs


@pytest.fixture
def hip(monkeypatch):
    """The functions that are asked of torch's HIP, on a machine that has no other library."""
    functions = collections.defaultdict(lambda: mock.Mock(return_value=0))

    def load(path):
        if not path.endswith("libtorch_hip.so"):
            raise OSError(f"{path}: cannot open shared object file")
        return functions

    monkeypatch.setattr("ctypes.CDLL", load)
    monkeypatch.setattr("torch.version.hip", "7.1")
    for name in "device", "mem_get_info", "ExternalStream", "stream":
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    for name in "own_stream", "driver", "_cuda_or_hip":
        monkeypatch.setattr(graphs, name, getattr(graphs, name).__wrapped__)
    return functions


def test_a_step_in_the_users_graph_needs_no_nvidia_driver(hip):
    with graphs.outside_capture(torch.device("cuda", 0)):
        assert hip["hipThreadExchangeStreamCaptureMode"].call_count == 1
    assert hip["hipThreadExchangeStreamCaptureMode"].call_count == 2
    assert hip["hipStreamCreateWithPriority"].call_count == 1


def test_the_exchanges_streams_need_no_nvidia_driver(hip):
    graphs.own_stream(torch.device("cuda", 0), "products", urgent=True)
    assert hip["hipStreamCreateWithPriority"].call_args.args[1:] == (1, -1)
