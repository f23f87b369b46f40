"""`for_trainer` under the real Trainer, and Muon under Accelerate."""

import math
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from optim_helpers import parameters

import polarmesh as pm

SCRIPT = Path(__file__).with_name("trainer_runs.py")


@pytest.fixture
def runs(monkeypatch):
    pytest.importorskip("transformers")
    state = pytest.importorskip("accelerate.state")
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    yield SimpleNamespace(**runpy.run_path(str(SCRIPT)))
    state.AcceleratorState._reset_state(reset_partial_state=True)


def by_name(optimizer, key):
    return {name: group[key] for group in optimizer.param_groups for name in group["param_names"]}


def test_it_takes_the_trainers_settings_and_spares_norms(runs, tmp_path):
    args = runs.arguments(tmp_path, max_steps=1, adam_beta2=0.9, adam_epsilon=1e-5)
    optimizer = runs.train(runs.tiny_llama(), args, roles={"head": {"lr": 0.5}})
    decays, plan = by_name(optimizer, "weight_decay"), optimizer.plan()
    assert decays == {name: 0.0 if "norm" in name else 0.1 for name in decays}
    assert by_name(optimizer, "initial_lr") == dict.fromkeys(decays, 0.01) | {"lm_head.weight": 0.5}
    assert set(by_name(optimizer, "adamw_betas").values()) == {(0.9, 0.9)}
    assert set(by_name(optimizer, "adamw_eps").values()) == {1e-5}
    assert all((row.algorithm == "muon") == ("_proj" in row.name) for row in plan)


def test_a_subclass_chooses_what_is_decayed(runs, tmp_path):
    class Choosy(pytest.importorskip("transformers").Trainer):
        def get_decay_parameter_names(self, model):
            return ["lm_head.weight"]

    args = runs.arguments(tmp_path)
    trainer = Choosy(runs.tiny_llama(), args, optimizer_cls_and_kwargs=pm.for_trainer(args))
    decays = by_name(trainer.create_optimizer(), "weight_decay")
    assert [name for name, decay in decays.items() if decay] == ["lm_head.weight"]


def test_the_users_options_win(runs, tmp_path):
    options = {"weight_decay": 0.3, "roles": {"norm": {"weight_decay": 0.2}}}
    factory, kwargs = pm.for_trainer(runs.arguments(tmp_path), **options)
    decays = by_name(factory()(runs.tiny_llama(), **kwargs), "weight_decay")
    assert decays == {name: 0.2 if "norm" in name else 0.3 for name in decays}


def test_what_cannot_work_is_refused(runs, tmp_path):
    args = runs.arguments(tmp_path)
    with pytest.raises(ValueError, match="only the first rank's"):
        pm.for_trainer(args, shard_state=True)
    with pytest.raises(TypeError, match="no option 'betas'"):
        pm.for_trainer(args, betas=(0.9, 0.9))
    with pytest.raises(TypeError, match="takes the TrainingArguments"):
        pm.for_trainer(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="'bais', which is no parameter"):
        pm.Muon.for_model(torch.nn.Linear(2, 2), no_decay=["bais"])


def test_a_peft_model_trains_and_resumes(runs, tmp_path):
    peft = pytest.importorskip("peft")
    whole, resumed = (
        peft.get_peft_model(runs.tiny_llama(), peft.LoraConfig(r=4, task_type="CAUSAL_LM"))
        for _ in range(2)
    )
    optimizer = runs.train(whole, runs.arguments(tmp_path))
    runs.spoiled(resumed)
    runs.train(resumed, runs.arguments(tmp_path / "resumed"), tmp_path / "checkpoint-2")
    assert {row.algorithm for row in optimizer.plan() if "lora" in row.name} == {"muon"}
    assert all(p.any() for name, p in whole.named_parameters() if "lora_B" in name)
    assert all(map(torch.equal, whole.parameters(), resumed.parameters()))


def test_a_run_that_for_model_started_goes_on_without_no_decay(runs, tmp_path):
    whole, args = runs.tiny_llama(), runs.arguments(tmp_path)
    data = [{"input_ids": row, "labels": row} for row in runs.ROWS]
    optimizers = pm.Muon.for_model(whole, args.learning_rate), None
    runs.transformers.Trainer(whole, args, train_dataset=data, optimizers=optimizers).train()

    resumed, args = runs.spoiled(runs.tiny_llama()), runs.arguments(tmp_path / "resumed")
    trainer = runs.transformers.Trainer(resumed, args, train_dataset=data)
    # As for TRL's trainers that have no such argument.
    trainer.optimizer_cls_and_kwargs = pm.for_trainer(args, no_decay=())
    trainer.train(str(tmp_path / "checkpoint-2"))
    assert all(map(torch.equal, whole.parameters(), resumed.parameters()))


def test_accelerate_sees_a_skipped_step(runs):
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True)
    accelerator.scaler = torch.amp.GradScaler("cpu")  # as for fp16 on a GPU
    (weight,) = parameters((8, 8))
    optimizer = pm.Muon([weight], 1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer, scheduler = accelerator.prepare(optimizer, scheduler)
    seen = []
    for factor in 1.0, torch.inf, 1.0:
        accelerator.backward(factor * weight.square().sum())
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
        seen.append((optimizer.step_was_skipped, *scheduler.get_last_lr()))
    assert seen == [(False, 0.5), (True, 0.5), (False, 0.25)]


@pytest.mark.parametrize("schedule", ["linear", "reduce_lr_on_plateau"])
def test_a_run_that_began_with_adamw_goes_on_with_its_moments_and_schedule(
    runs, tmp_path, schedule
):
    more = {"lr_scheduler_type": schedule, "logging_steps": 1, "eval_strategy": "epoch"}
    data = [{"input_ids": row, "labels": row} for row in runs.ROWS]

    def train(folder, options=None, **arguments):
        args = runs.arguments(tmp_path / folder, **more, **arguments)
        trainer = runs.transformers.Trainer(runs.tiny_llama(), args, None, data, data[:1])
        if options is not None:
            trainer.optimizer_cls_and_kwargs = pm.for_trainer(args, **options)
        trainer.train(None if options is None else str(tmp_path / "adamw" / "checkpoint-2"))
        logs = trainer.state.log_history
        return trainer.model, [log["learning_rate"] for log in logs if "loss" in log]

    whole, rates = train("adamw")
    with pytest.warns(UserWarning, match="was saved with AdamW"):
        same, same_rates = train("same", {"rule": "adamw"})
    assert same_rates == rates
    torch.testing.assert_close(same.state_dict(), whole.state_dict())
    with pytest.warns(UserWarning, match="was saved with AdamW"):
        switched, new_rates = train("muon", {"lr": 0.02})
    assert new_rates == pytest.approx(rates[:2] + [2 * rate for rate in rates[2:]])
    assert not torch.allclose(switched.lm_head.weight, whole.lm_head.weight)


def test_track_stats_reaches_the_logs(runs, tmp_path):
    class Reporter(runs.transformers.TrainerCallback):
        def on_log(self, *_, logs, **__):
            reported.append(dict(logs))

    reported, model = [], runs.tiny_llama()
    args = runs.arguments(tmp_path, max_steps=1, logging_steps=1, max_grad_norm=1e9)
    data = [{"input_ids": row, "labels": row} for row in runs.ROWS]
    trainer = runs.transformers.Trainer(model, args, train_dataset=data, callbacks=[Reporter()])
    trainer.optimizer_cls_and_kwargs = pm.for_trainer(args, track_stats=True)
    trainer.train()
    pairs = zip(model.named_parameters(), runs.tiny_llama().parameters(), strict=True)
    moved = torch.cat([(new - old).flatten() for (name, new), old in pairs if "_proj" in name])
    for logs in reported[0], trainer.state.log_history[0]:
        assert logs["muon/update_rms"] == pytest.approx(moved.square().mean().sqrt().item(), 1e-3)
        total = math.hypot(logs["muon/grad_norm"], logs["adamw/grad_norm"])
        assert total == pytest.approx(logs["grad_norm"], 1e-4)
