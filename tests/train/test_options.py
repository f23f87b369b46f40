"""The options of `polarmesh train` that reach the optimizer, and the curves beside the loss."""

import json
import math

import multirank
import pytest
import torch
from matrices import error

from polarmesh.monitor import loading
from polarmesh.train import trainer
from polarmesh.train.model import GPT, summed_loss
from polarmesh.train.settings import PRESETS, RULES, Preset, Request
from polarmesh.train.text import Windows, read_text

QUICK = "--text text.txt --json"
SMALLEST = Preset(2, 2, 16, 8, 5, 4, 1, muon_lr=0.02, adamw_lr=0.01)
EVERY_OPTION = "--cautious-decay --state-bits 8 --shard-state --max-grad-norm 0.5 --qk-clip 0.005"


@pytest.fixture(autouse=True)
def _smallest(monkeypatch):
    monkeypatch.setitem(PRESETS, "tiny", SMALLEST)


def saved(out):
    return torch.load(f"{out}/checkpoint.pt", weights_only=True, map_location="cpu")


def assert_same(one, other):
    def tensors(contents):
        return contents["model"], contents["optimizer"]["state"]

    torch.testing.assert_close(tensors(one), tensors(other), rtol=0, atol=0)


def curves(run):
    return {name: it.values for name, it in loading.load(run["recording"]).ranks[0].series.items()}


@pytest.mark.parametrize("rule", RULES)
def test_each_rule_learns_and_resumes_exactly_with_every_option(train, rule):
    options = f"{QUICK} --rule {rule} {EVERY_OPTION} --no-sample"
    whole = train(f"{options} --out whole").summary
    train(f"{options} --steps 2 --out parts")
    resumed = train("--resume --steps 4 --out parts --no-sample --json").summary
    assert_same(saved("parts"), saved("whole"))
    assert resumed["validation_loss"] == whole["validation_loss"] < whole["first_validation_loss"]
    wanted = {"rule": rule, "cautious_decay": True, "state_bits": 8, "shard_state": True}
    assert (wanted | {"max_grad_norm": 0.5, "qk_clip": 0.005}).items() <= resumed.items()
    assert (resumed["ortho_backend"] is None) == (rule in ("adamw", "lion"))
    assert (saved("whole")["optimizer"]["param_groups"][0]["rule"] or "muon").startswith(rule)


def test_each_option_changes_the_run_and_measuring_does_not(train):
    plain = train(f"{QUICK} --out plain").summary
    train(f"{QUICK} --out unmeasured --no-sample")
    assert_same(saved("unmeasured"), saved("plain"))
    runs = {
        option: train(f"{QUICK} --no-sample {option}").summary
        for option in ("--cautious-decay", "--state-bits 16", "--max-grad-norm inf")
    }
    assert plain["final_loss"] not in [run["final_loss"] for run in runs.values()]
    assert runs["--max-grad-norm inf"]["max_grad_norm"] is plain["qk_clip"] is None
    assert runs["--state-bits 16"]["state_bytes"] == pytest.approx(plain["state_bytes"] / 2, 0.01)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_the_curves_are_the_norm_and_logit_before_clipping(train, folder, monkeypatch, optimizer):
    options = f"{QUICK} --optimizer {optimizer} --steps 12"
    free = curves(train(options).summary)["largest attention logit"]
    threshold = free[0] / 2
    clipped = curves(train(f"{options} --max-grad-norm 0.01 --qk-clip {threshold}").summary)
    assert clipped["largest attention logit"][-1] < 2 * threshold < free[-1]

    logits, attend = [], torch.nn.functional.scaled_dot_product_attention

    def noting(q, k, v, is_causal):
        logits.append((q @ k.mT / math.sqrt(q.shape[-1])).tril().max().item())
        return attend(q, k, v, is_causal=is_causal)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
    model = GPT(SMALLEST.layers, SMALLEST.heads, SMALLEST.width, SMALLEST.context)
    batch = Windows(read_text(folder / "text.txt"), SMALLEST.context).batch(0, 1, 5)
    (summed_loss(model, batch) / batch[:, 1:].numel()).backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()
    assert clipped["gradient norm"][0] == pytest.approx(norm, rel=1e-5)
    assert clipped["largest attention logit"][0] == pytest.approx(max(logits), rel=1e-5)


@pytest.mark.parametrize("options", ["", "--rule lion --state-bits 8", "--optimizer adamw"])
def test_one_gradient_that_is_not_finite_ends_the_run(train, monkeypatch, options):
    """Though the loss is finite, and Muon would only skip that matrix."""
    original = trainer.Trainer.step

    def step(self, step, measure_logits):
        if step == 3:
            self.model.blocks[1].mlp_in.weight.register_hook(lambda gradient: gradient / 0)
        return original(self, step, measure_logits)

    monkeypatch.setattr(trainer.Trainer, "step", step)
    train(f"{QUICK} --no-sample {options}").check_refused("step 3: the loss or its gradient")


def test_a_run_of_torchs_adamw_cannot_gain_our_options(train):
    train(f"{QUICK} --optimizer adamw --no-sample")
    train("--resume --shard-state").check_refused("no --shard-state", "so leave it out")
    train("--resume --rule muon").check_refused("--rule is muon", "trained with adamw")


def test_elementwise_rules_get_their_own_learning_rates():
    rates = [Request(rule=rule).new_settings().lr for rule in RULES]
    assert rates == [0.02] * 5 + [0.01, 0.0025]


# Each job is a run on some of the three ranks. `again` saves what it loaded, without a step.
JOBS = f"""
import dataclasses, json, shutil
from pathlib import Path
import polarmesh as pm, pytest
from polarmesh.train import run
from polarmesh.train.settings import PRESETS, Preset, Request

PRESETS["tiny"] = {SMALLEST}
OPTIONS = dict(text=Path("text.txt"), rule="normuon", cautious_decay=True, state_bits=8,
               shard_state=True, max_grad_norm=0.5, qk_clip=0.005)
summaries = {{}}

def job(comm, out, start=None, **options):
    if start and comm.rank == 0:
        shutil.copytree(start, out)
    comm.barrier()
    request = Request(out=Path(out), resume=bool(start), device="cpu", sample=False, **options)
    summaries[out] = dataclasses.asdict(run.train(request, comm))

with pm.init("gloo", device="cpu") as world:
    with world.split(world.rank // 2) as pair:
        if pair.size == 2:
            job(pair, "whole", steps=4, **OPTIONS)
            job(pair, "begun", steps=2, **OPTIONS)
            job(pair, "on 2", "begun", steps=4)
    job(world, "on 3", "begun", steps=4)
    job(world, "replicated", "begun", steps=4, shard_state=False)
    complete = run._Run.complete
    run._Run.complete = lambda self, report: (self._save(), complete(self, report))[1]
    job(world, "again", "begun")

    def spoiling(self, step, measure_logits, take=run.Trainer.step):
        if step == 4 and world.rank == 1:
            self.model.blocks[1].mlp_in.weight.register_hook(lambda gradient: gradient / 0)
        return take(self, step, measure_logits)

    run._Run.complete, run.Trainer.step = complete, spoiling
    with pytest.raises(run.RunError, match="step 4: the loss or its gradient"):
        job(world, "spoilt", "begun", steps=4)
    if world.rank == 0:
        print(json.dumps(summaries))
"""


def test_sharded_state_resumes_on_any_number_of_ranks(train):
    runs = json.loads(multirank.run(["-c", JOBS], 3).check().stdout)
    assert_same(saved("on 2"), saved("whole"))
    assert_same(saved("again"), saved("begun"))
    assert runs["on 3"]["shard_state"]
    assert runs["on 3"]["state_bytes"] < 0.6 * runs["replicated"]["state_bytes"]
    assert [run["warnings"] for run in runs.values()] == [[]] * len(runs)

    start, end = saved("begun")["model"], saved("whole")["model"]
    train("--resume --out begun --steps 4 --no-sample")
    for out in ("on 3", "replicated", "begun"):
        for name, weights in saved(out)["model"].items():
            # Gradients add up in another order, which can tip the rounding of 8-bit state.
            assert error(weights - start[name], end[name] - start[name]) < 2**-7, (out, name)


@pytest.mark.gpu
@pytest.mark.parametrize("rule", ["normuon", "lion"])
def test_a_step_never_waits_for_the_gpu(train, monkeypatch, rule):
    original = trainer.Trainer.step

    def step(self, step, measure_logits):
        torch.cuda.set_sync_debug_mode("error" if step > 11 else "default")
        try:
            return original(self, step, measure_logits)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(trainer.Trainer, "step", step)
    options = f"--preset small --device auto --backend auto --steps 30 --rule {rule}"
    run = train(f"--json {options} {EVERY_OPTION} --qk-clip 1").summary
    assert run["validation_loss"] < run["first_validation_loss"] - 1
    found = curves(run)
    assert len(found.pop("validation loss")) == 2
    assert all(len(values) == 4 and (values > 0).all() for values in found.values())


def test_offload_may_change_on_resuming_and_leaves_the_run_as_it_is(train):
    options = f"{QUICK} --max-grad-norm inf --qk-clip 0.005 --no-sample"
    train(f"{options} --out plain")
    first = train(f"{options} --offload all --steps 2 --out parts").summary
    then = train("--resume --offload state --steps 4 --out parts --no-sample --json").summary
    assert (first["offload"], then["offload"]) == ("all", "state")
    assert_same(saved("parts"), saved("plain"))
