"""Runs `cases.py` on real ranks."""

from pathlib import Path

import multirank
import pytest
import rank_cases

CASES = Path(__file__).with_name("cases.py")


# The slowest cases run on one or two sizes. On NCCL all run on both.
_RULES = "every_rule_(un|sk)|narrow_state"
_STEADY = (
    "after_steady|every_rank_takes|returns_on|partial_gradient_|rounds_overlap|_drift|connected"
)
ON_OTHER_SIZES = {
    2: f"{_RULES}|users_rules_on",
    3: f"{_STEADY}|replicas_that_differ|users_rules|square_state|rescaling_sends",
    4: f"{_RULES}|{_STEADY}|dion2|sharded_state|state_stays|float64|fp32_on|every_cut_under"
    "|users_rules_under|square_state|examples_rules|rescaling_sends",
}


def run(ranks, device, folder, **env):
    backend = "nccl" if device == "cuda" else "gloo"
    job = multirank.run(
        [CASES, device, folder],
        ranks,
        backend=backend,
        timeout=550,
        env=env,
        fresh=device == "interpreter",
    )
    print(*(line for line in job.stdouts[0].splitlines() if line[:1].isalpha()), sep="\n")
    rank_cases.check(job, ranks)


def test_every_case_on_2_then_3_then_4_ranks(tmp_path):
    """In one test, because each job resumes from the checkpoints of those before it."""
    for ranks, elsewhere in ON_OTHER_SIZES.items():
        run(ranks, "cpu", tmp_path, POLARMESH_TEST_CASES=f"^(?!.*({elsewhere}))")


def test_the_kernels_and_nccls_protocol_in_the_interpreter(tmp_path):
    pytest.importorskip("triton")
    wanted = "every_rule_(un|sk)|clipping|narrow|sharded_state|after_steady|every_rank_takes"
    wanted += "|returns_on|partial_gradient_|rounds_overlap|without_kernels|several_buckets"
    wanted += "|users_rules_under"
    wanted += "|without_the_gradient|differ_later|sends_checksums"
    run(2, "interpreter", tmp_path, POLARMESH_TEST_CASES=wanted, TRITON_INTERPRET="1")


@pytest.mark.gpu
def test_llama_1b_on_4_ranks_needs_few_collectives_and_the_formulas_bytes():
    script = CASES.with_name("llama_traffic.py")
    print(multirank.run([script], 4, backend="nccl", timeout=400).check().stdouts[0])


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [2, 4])
def test_every_case_on_nccl(ranks, tmp_path):
    run(ranks, "cuda", tmp_path)
