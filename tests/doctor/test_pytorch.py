from types import SimpleNamespace

import pytest
import torch

from polarmesh.bench.muon import run
from polarmesh.doctor.findings import Status
from polarmesh.doctor.pytorch import check_triton
from polarmesh.kernels.runtime import probe
from polarmesh.launch import Launch


@pytest.mark.parametrize(
    ("version", "capability", "status"),
    [
        ("3.9.0", (9, 0), Status.OK),
        ("3.60.0", (9, 0), Status.WARNING),
        ("4.0.0", (8, 0), Status.OK),
    ],
)
def test_hopper_is_told_when_its_triton_gets_no_chain(
    monkeypatch, capsys, version, capability, status
):
    pytest.importorskip("triton")
    monkeypatch.setattr(probe, "probe", lambda *_: probe.TritonProbe(True, "usable", version))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a GPU")
    assert check_triton(SimpleNamespace(torch_works=True, launch=Launch())).status == status

    monkeypatch.setattr(run, "resolve_backend", lambda *_: "triton")
    run.announced_backend("auto", torch.device("cuda"))
    said = f"is off: it has not run on Triton {version}; install" in capsys.readouterr().err
    assert said == (status == Status.WARNING)
