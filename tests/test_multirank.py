"""A forked rank must look like a new process, or every multi-rank test would prove less."""

import json
import signal

import multirank
import pytest

DESCRIBE = """
import json, os, random, sys, numpy, torch
same = [__name__, sys.argv, sys.path[0], os.getcwd(), os.environ["MARK"], os.environ["RANK"]]
drawn = [hash("text"), random.random(), numpy.random.random(), torch.rand(4).tolist()]
print(json.dumps([same, drawn]))
"""


def test_forked_ranks_see_what_new_ones_do_and_draw_their_own_numbers(tmp_path):
    def describe(ranks, fresh):
        options = {"env": {"MARK": "set"}, "cwd": tmp_path, "fresh": fresh}
        job = multirank.run(["-c", DESCRIBE, "word"], ranks, **options).check()
        return [json.loads(stdout) for stdout in job.stdouts]

    ((new, _),) = describe(1, fresh=True)
    (forked, first), (_, second), (_, third) = describe(3, fresh=False)

    assert forked == new
    assert all(one != other for one, other in zip(first, second, strict=True))
    assert all(one != other for one, other in zip(first[1:], third[1:], strict=True))


@pytest.mark.parametrize(
    ("ending", "status", "output"),
    [
        ("raise SystemExit(3)", 3, "at exit\n"),
        ("class A: __del__ = lambda _: print('freed')\na = A()", 0, "at exit\nfreed\n"),
        ("1 / 0", 1, "at exit\n"),
        ("raise KeyboardInterrupt", -signal.SIGINT, "at exit\n"),
        ("import signal; signal.raise_signal(signal.SIGKILL)", -signal.SIGKILL, ""),
    ],
)
def test_a_forked_rank_ends_as_python_does(ending, status, output):
    job = multirank.run(["-c", f"import atexit; atexit.register(print, 'at exit')\n{ending}"], 1)
    assert (job.returncodes, job.stdouts) == ([status], [output])
