"""Runs the cases of DeepSpeed and FSDP1 on real ranks."""

from pathlib import Path

import multirank
import pytest
import rank_cases

JOB = Path(__file__).with_name("flat_job.py")
ON_3_RANKS = "^ZeRO 1$|^ZeRO 2, (round|fp16)|^ZeRO 3, (sub|bf16)|^FSDP1$|^FSDP1, bf16"


def run(ranks, cases, *arguments, backend="gloo", **env):
    env |= {"POLARMESH_TEST_CASES": cases}
    job = multirank.run([JOB, *arguments], ranks, backend=backend, timeout=500, env=env)
    print(*(line for line in job.stdouts[0].splitlines() if "from one process" in line), sep="\n")
    rank_cases.check(job, ranks)


def test_every_case_on_2_ranks(tmp_path):
    run(2, "^(?!.*on_the_kernels)", tmp_path)


def test_every_stage_on_3_ranks(tmp_path):
    run(3, ON_3_RANKS, tmp_path)


def test_the_kernels_in_the_interpreter(tmp_path):
    pytest.importorskip("triton")
    run(2, "on_the_kernels", tmp_path, "interpreter", TRITON_INTERPRET="1")


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [2, 3])
def test_on_nccl(ranks, tmp_path):
    run(ranks, "" if ranks == 2 else ON_3_RANKS, tmp_path, backend="nccl")
