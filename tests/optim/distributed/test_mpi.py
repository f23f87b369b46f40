from pathlib import Path

import multirank
import rank_cases


def test_sharded_state_and_ranks_that_differ():
    script = Path(__file__).with_name("mpi_cases.py")
    rank_cases.check(multirank.run([script], 2, backend="mpi", timeout=240), 2)
