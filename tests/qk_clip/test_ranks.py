from pathlib import Path

import multirank
import rank_cases


def test_every_layout_gives_what_one_process_does():
    script, on_cpu = Path(__file__).with_name("cases.py"), {"CUDA_VISIBLE_DEVICES": ""}
    rank_cases.check(multirank.run([script], 4, backend="gloo", timeout=240, env=on_cpu), 4)
