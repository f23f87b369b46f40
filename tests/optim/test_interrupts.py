"""A step leaves the handling of Ctrl-C as it found it."""

import faulthandler
import signal

import pytest
from optim_helpers import parameters, run

import polarmesh as pm


class Interrupted(pm.rules.Muon):
    def apply(self, update, state, context):
        signal.raise_signal(signal.SIGINT)
        return super().apply(update, state, context)


def test_faulthandler_hears_ctrl_c_during_a_step_and_after_it(tmp_path):
    params, log = parameters((8, 8)), tmp_path / "stacks"
    before = params[0].detach().clone()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with log.open("w") as file:
        faulthandler.register(signal.SIGINT, file, all_threads=False, chain=True)
        try:
            with pytest.raises(KeyboardInterrupt):
                run(pm.Muon(params, rule=Interrupted()), params, 1)
            assert (params[0] != before).all()  # The step finished first.
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
        finally:
            faulthandler.unregister(signal.SIGINT)
            signal.signal(signal.SIGINT, previous)
    assert log.read_text().count("most recent call first") == 2
