"""The Trainer, Accelerate and Lightning on two ranks. The cases are in two_ranks.py."""

from importlib.util import find_spec
from pathlib import Path

import multirank
import pytest
import rank_cases

SCRIPT = Path(__file__).with_name("two_ranks.py")


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_each_library_divides_the_work_matches_one_process_and_resumes(backend, tmp_path):
    if not all(map(find_spec, ["transformers", "accelerate", "peft", "lightning"])):
        pytest.skip("needs transformers, accelerate, peft and lightning")
    env = {"CUDA_VISIBLE_DEVICES": ""} if backend == "gloo" else {}
    job = multirank.run([SCRIPT, tmp_path], 2, backend=backend, env=env, timeout=400)
    print(*(line for line in job.stdouts[0].splitlines() if "one process" in line), sep="\n")
    rank_cases.check(job, 2)
