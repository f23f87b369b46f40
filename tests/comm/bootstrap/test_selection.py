"""Which back end and which GPU the ranks choose. The GPUs are made up."""

import types

import pytest
import torch

import polarmesh as pm
from polarmesh.comm import probe
from polarmesh.comm.bootstrap import devices
from polarmesh.comm.bootstrap.selection import Introduction, choose, describe_rank
from polarmesh.launch import detect


def members(*places, problem=""):
    return [Introduction("", host, gpu, host, problem) for host, gpu in places]


@pytest.mark.parametrize(
    ("job", "has_mpi", "expected"),
    [
        (members(("a", "0"), ("a", "1"), ("b", "0")), True, "nccl"),
        (members(("a", "0"), ("a", "0")), True, "mpi"),
        (members(("a", "0"), ("a", "0")), False, "gloo"),
        (members(("a", "0")) + members(("b", ""), problem="no GPU"), False, "gloo"),
    ],
)
def test_auto(job, has_mpi, expected):
    assert choose("auto", job, has_mpi) == expected


def test_nccl_refuses_a_shared_gpu():
    with pytest.raises(pm.BackendUnavailableError, match="ranks 0, 2 share one"):
        choose("nccl", members(("a", "0"), ("a", "1"), ("a", "0")), has_mpi=False)


@pytest.mark.parametrize(
    ("name", "ranks", "expected"),
    [
        ("AMD Instinct MI300X", 2, "nccl"),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", 2, "gloo"),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", 1, "nccl"),
    ],
)
def test_auto_on_rocm_and_on_slices_of_a_gpu(monkeypatch, name, ranks, expected):
    def properties(device):
        return types.SimpleNamespace(name=name, uuid=device.index)

    if "AMD" in name:
        monkeypatch.setattr(torch.version, "hip", "7.0")
        monkeypatch.setattr(torch.version, "cuda", None)
        monkeypatch.setattr("sys.platform", "linux")
        monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    else:
        monkeypatch.setattr("polarmesh.comm.backends.probes._probe_nccl", lambda: probe("gloo"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    job = [describe_rank("auto", None, torch.device("cuda", rank)) for rank in range(ranks)]
    assert choose("auto", job, has_mpi=False) == expected


@pytest.mark.parametrize(
    ("hosts", "local_ranks", "set_by_user", "expected"),
    [
        ("aaaa", "0123", [0, 0, 0, 0], [0, 1, 2, 3]),
        ("aa", "01", [1, 0], [1, 0]),
        ("aa", None, [2, 3], [2, 3]),
        ("a", None, [5], [5]),
        ("aabb", None, [0, 1, 0, 1], [0, 1, 0, 1]),
        ("abab", None, [0, 0, 0, 0], [0, 0, 1, 1]),
        ("ab", "01", [0, 0], [0, 1]),  # two containers on one machine
    ],
)
def test_the_users_gpu_holds(hosts, local_ranks, set_by_user, expected):
    def index(rank):
        env = {"RANK": str(rank), "WORLD_SIZE": str(len(hosts))}
        env |= {"LOCAL_RANK": local_ranks[rank]} if local_ranks else {}
        everyone = list(zip(hosts, set_by_user, strict=True))
        peers = types.SimpleNamespace(rank=rank, gather=lambda _: everyone)
        return devices.default_index(peers, detect(env), set_by_user[rank])

    assert [index(rank) for rank in range(len(hosts))] == expected


def test_init_keeps_the_current_gpu(monkeypatch):
    selected = []
    made_up = {"is_available": True, "is_initialized": True, "current_device": 2, "device_count": 4}
    for name, value in made_up.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr(torch.cuda, "set_device", selected.append)
    with pm.init("gloo") as comm:
        assert [comm.device] == selected == [torch.device("cuda", 2)]
