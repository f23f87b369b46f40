import json

import multirank
import pytest

from polarmesh.cli.bench_ddp import ddp

BENCH = ["-m", "polarmesh", "bench", "ddp", "--preset", "tiny", "--rounds", "2"]


def test_two_ranks_match_distributed_data_parallel():
    job = multirank.run([*BENCH, "--backend", "gloo", "--json"], 2, launcher="torchrun").check()
    report = json.loads(job.stdout)
    (row,) = report["rows"]
    assert (report["world_size"], report["backend"], row["preset"]) == (2, "gloo", "tiny")
    assert row["gradient_difference"] < 1e-5
    assert row["ratio"] == row["polarmesh_ms"] / min(row["ddp_ms"], row["ddp_bucket_view_ms"])


def test_one_rank_prints_the_table_and_says_what_it_is_worth(capsys, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", multirank.LOOPBACK)  # restored afterwards
    ddp(backend="gloo", preset=["tiny"], rounds=1)
    table, warning = capsys.readouterr()
    assert "tiny" in table
    assert "nothing to average" in warning


@pytest.mark.parametrize(
    ("options", "message"),
    [({"backend": "mpi"}, "'mpi'"), ({"preset": ["huge"]}, "'huge'"), ({"rounds": 0}, "is 0")],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        ddp(**options)
