"""Runs `saving_cases.py` on two ranks."""

from pathlib import Path

import multirank
import rank_cases


def test_divided_state_is_saved_whole_or_the_user_is_told(tmp_path):
    script = Path(__file__).with_name("saving_cases.py")
    rank_cases.check(multirank.run([script, tmp_path], 2, backend="gloo", timeout=120), 2)
