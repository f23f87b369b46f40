"""Offload under Hugging Face's Trainer, which clips through `.grad` and wraps the optimizer."""

from unittest import mock

import pytest
import torch

import polarmesh as pm
from polarmesh.optim.offload.host_gradient import HostGradient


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


@pytest.mark.parametrize("has_scaler", [False, True])
def test_the_trainers_own_clipping_logs_the_norm_and_fetches_nothing(runs, tmp_path, has_scaler):
    found = []
    for offload in None, "all":
        args = runs.arguments(tmp_path, max_grad_norm=0.01, logging_steps=1, save_strategy="no")
        model, data = runs.tiny_llama(), [{"input_ids": row, "labels": row} for row in runs.ROWS]
        ours = pm.for_trainer(args, offload=offload)
        trainer = runs.transformers.Trainer(model, args, None, data, optimizer_cls_and_kwargs=ours)
        if has_scaler:  # As for fp16 on a GPU, with an overflow in the second step.
            accelerator, factors = trainer.accelerator, iter([1, torch.inf, 1, 1])
            accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler("cpu"), True
            accelerator.state._mixed_precision = "fp16"
            model.lm_head.weight.register_hook(lambda g, factors=factors: g * next(factors))
        spy = {"autospec": True, "side_effect": HostGradient.fetched}
        with mock.patch.object(HostGradient, "fetched", **spy) as fetched:
            trainer.train()
        norms = [logs["grad_norm"] for logs in trainer.state.log_history[:4]]
        found.append((torch.tensor(norms), model.state_dict()))

    torch.testing.assert_close(*found, rtol=0, atol=1e-5, equal_nan=True)
    assert [0.01 < norm < 10 for norm in norms] == [True, not has_scaler, True, True]
    # Only GradScaler's search for an overflow needs the values.
    assert fetched.call_count == 4 * len([*model.parameters()]) * has_scaler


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
