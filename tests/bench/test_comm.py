"""`polarmesh bench comm`: its columns, formulas and checks. No test judges a time."""

import json

import multirank
import pytest
import torch

import polarmesh as pm
from polarmesh.bench import comm
from polarmesh.cli import bench_comm as cli

QUICK = ["-m", "polarmesh", "bench", "comm", "--min-bytes=1K", "--max-bytes=1K", "--rounds=1"]


@pytest.mark.parametrize(
    ("backend", "ranks", "libraries"),
    [
        ("mpi", 3, ["polarmesh", "mpi4py", "torch"]),
        ("gloo", 2, ["polarmesh", "torch"]),
        pytest.param("nccl", 2, ["polarmesh", "torch"], marks=pytest.mark.gpu),
    ],
)
def test_every_collective_is_right_on_every_library(backend, ranks, libraries):
    job = multirank.run([*QUICK, f"--backend={backend}", "--json"], ranks, backend=backend).check()
    report = json.loads(job.stdout[job.stdout.index("{") :] if backend == "nccl" else job.stdout)
    assert (report["backend"], report["world_size"], report["check"]) == (backend, ranks, False)
    rows = report["rows"]
    expected = [(name, library) for name in comm.COLLECTIVES for library in libraries]
    assert [(row["collective"], row["library"]) for row in rows] == expected
    share = (ranks - 1) / ranks
    factors = dict.fromkeys(["all_gather", "reduce_scatter", "all_to_all"], share)
    for row in rows:
        factor = (
            2 * share if row["collective"] == "all_reduce" else factors.get(row["collective"], 1)
        )
        assert row["wrong"] == 0
        assert row["algbw_gbps"] == pytest.approx(row["size_bytes"] / row["time_us"] / 1e3)
        assert row["busbw_gbps"] == pytest.approx(row["algbw_gbps"] * factor)
        assert row["size_bytes"] == 4 * row["count"] * (
            ranks if row["collective"] in factors else 1
        )


def test_wrong_values_are_shown_and_fail_the_command(monkeypatch, capsys):
    def gather_zeros(self, tensor, *, out=None):
        return tensor if out is None else out.zero_()

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", multirank.LOOPBACK)
    monkeypatch.setattr(pm.Communicator, "all_gather", gather_zeros)
    with pytest.raises(pm.CommunicationError, match="polarmesh's all_gather of 52 bytes gave 12"):
        cli.comm("gloo", ["all_gather"], "52", "52", rounds=1)
    heading, _, ours, theirs = (line.split() for line in capsys.readouterr().out.split("\n")[3:7])
    assert [row[heading.index("#wrong")] for row in (ours, theirs)] == ["12", "0"]
    assert not torch.distributed.is_initialized()


def test_sizes():
    assert [comm.parse_size(text) for text in ("8", "4k", "1MiB")] == [8, 4096, 2**20]
    assert comm.sweep(8, 600, 8) == [8, 64, 512]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_bytes": "lots"}, "not 'lots'"),
        ({"min_bytes": "0"}, "above 0"),
        ({"min_bytes": "1G"}, "is above --max-bytes"),
        ({"factor": 1}, "--factor must be at least 2"),
        ({"rounds": 0}, "--rounds must be at least 1"),
        ({"dtype": "float"}, "unknown dtype 'float'"),
        ({"collective": ["gather"]}, "unknown collective 'gather'"),
        ({"collective": ["sendrecv"], "backend": "gloo"}, "needs two ranks"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        cli.comm(**options)
