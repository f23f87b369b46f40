"""Offload under Hugging Face's Trainer, which clips through `.grad` and wraps the optimizer."""

from unittest import mock

import pytest
import torch

import polarmesh as pm


@pytest.fixture
def runs(monkeypatch):
    pytest.importorskip("transformers")
    state = pytest.importorskip("accelerate.state")
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    yield pytest.importorskip("integrations.trainer_runs")
    state.AcceleratorState._reset_state(reset_partial_state=True)


def test_it_clips_and_resumes_as_without_offload(runs, tmp_path):
    model, twin = runs.spoiled(runs.tiny_llama()), runs.tiny_llama()
    runs.train(twin, runs.arguments(tmp_path / "plain", max_grad_norm=0.01))

    arguments = runs.arguments(tmp_path / "offloaded", max_grad_norm=0.01)
    runs.train(model, arguments, tmp_path / "plain" / "checkpoint-2", offload="all")

    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-5)


def test_accelerate_is_given_no_state_to_move_to_the_device(runs):
    from accelerate import Accelerator, optimizer

    model = runs.tiny_llama()
    muon = pm.Muon.for_model(model, offload="state")
    model(runs.ROWS, labels=runs.ROWS).loss.backward()
    muon.step()
    before = dict(muon.state)

    with mock.patch.object(optimizer, "move_to_device", wraps=optimizer.move_to_device) as move:
        Accelerator().prepare(muon)

    assert move.call_args_list[0].args[0]["state"] == {}
    assert all(muon.state[parameter] is state for parameter, state in before.items())
