"""Users' rules across ranks: sums, the weights, and state that stays on a matrix's owner."""

import copy
import math
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
import traffic
from matrices import error
from models import whole
from optim.rules_for_tests import USERS_RULES, WarmingUp, Whitening, from_the_examples
from option_cases import FEW, REPLICAS, pair_for
from pairs import case, every_placement, through_a_file
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard

import polarmesh as pm


def keeps_columns_in_order(shape, placements, options):
    is_convolution = len(shape) == 4 and not options.get("stacked")
    return not is_convolution or all(getattr(p, "dim", 0) < 2 for p in placements or ())


def check_users_rules(world, specs, **options):
    specs = [spec for spec in specs if keeps_columns_in_order(*spec[:2], dict(*spec[2:]))]
    for name, rule in USERS_RULES.items():
        pair = pair_for(world, specs, rule=rule, hyperball=name == "trusting", **options)
        pair.run(range(2)).check(world.exact[1])
        held = (t for state in pair.optimizer.state.values() for t in state.values())
        held = sum(getattr(t, "_local_tensor", t).nbytes for t in held)
        assert held == pair.optimizer.plan().state_bytes[world.rank], name


@case
def users_rules_under_every_placement(world):
    check_users_rules(world, FEW[:6] if world.defers else list(every_placement(1)))
    check_users_rules(world, REPLICAS[1:3], shard_state=True, max_grad_norm=1.0)


class Changing(pm.rules.Muon):
    """Its formulas change in step 2. `apply` leaves the kernels in step 3, and `direction` in 4."""

    is_logging = False

    def direction(self, gradient, state, context):
        gradient = gradient.clamp(-1, 1) if context.step > 1 else gradient
        gradient = gradient.tanh() if context.step > 3 else gradient
        return super().direction(gradient, state, context)

    def apply(self, update, state, context):
        if self.is_logging:
            update.norm()
        return context.lr * (update.tanh() if context.step > 2 else update)


@case
def users_rules_under_formulas_that_change(world):
    with warnings.catch_warnings(action="ignore"):
        for specs, options in (FEW[:1], {}), (REPLICAS[:1], {"shard_state": True}):
            pair = pair_for(world, specs, rule=Changing(), **options)
            for step in range(4):
                pair.run([step])
                # What one rank alone finds between two steps must not outlast that.
                Changing.is_logging = world.is_last
                pair.optimizer.plan()
                Changing.is_logging = False
            pair.check(world.exact[1])
            assert not pair.optimizer.skipped_steps()


@case
def users_rules_under_a_rank_that_packs_nothing(world):
    """That rank must not add the last step's sums to this step's."""
    pair = pair_for(world, REPLICAS[:1], rule=WarmingUp(), shard_state=True)
    pair.run(range(3)).check(world.exact[1])
    # Nor under plain Muon, with a matrix of fewer rows than there are ranks.
    pair_for(world, [((world.size - 1, 9), [Shard(0)])]).run(range(3)).check(world.exact[1])


@case
def users_rules_on_a_grid(world):
    specs = list(every_placement(2))[:: 17 if world.defers else 5]
    check_users_rules(world, specs, mesh=world.meshes.grid)


@case
def rescaling_sends_sums_and_no_weights(world):
    sent = []
    for options in {}, {"hyperball": True}, {"rule": "muown"}:
        pair = pair_for(world, [((64, 256), [Shard(0)])] * world.size, **options).run([0])
        with traffic.recorded() as calls:
            pair.run([1])
        sent.append(sum(call.nbytes for call in calls))
    assert sent[0] < min(sent[1:]) <= max(sent) < 1.25 * sent[0]


class Square(pm.rules.Rule):
    state = {"gram": pm.rules.StateSpec(("input", "input"))}  # noqa: RUF012

    def transform(self, direction, state, context):
        return direction @ state["gram"].lerp_(direction.mT @ direction, 0.5)


@case
def square_state_stays_on_its_owner(world):
    """Even while the other matrices come and go, and one of them skips a step."""
    specs = [((4, 64), [Shard(1)])] * world.size + [((2, 4, 64), [Replicate()])]
    pair = pair_for(world, specs, rule=Square()).run([0])
    owners = [row.owners for row in pair.optimizer.plan()]
    assert {owner for (owner,) in owners[:-1]} == set(range(world.size))
    pair.params[0].requires_grad = pair.twins[0].requires_grad = False
    for step in 1, 2:
        pair.give_gradients(step)
        pair.params[0].grad = pair.twins[0].grad = None
        pair.params[1].grad *= math.nan if step == 1 else 1.0
        pair.twins[1].grad *= math.nan if step == 1 else 1.0
        with traffic.recorded() as calls:
            pair.step()
    assert max(call.nbytes for call in calls if call.dtype.is_floating_point) < 64 * 64 * 4
    assert [row.owners for row in pair.optimizer.plan()][1:] == owners[1:]
    for param, ranks in zip(pair.params, owners, strict=True):
        assert pair.optimizer.state[param]["gram"].numel() == 64 * 64 * ranks.count(world.rank)

    ours = through_a_file(pair.optimizer.full_state_dict())
    with pytest.warns(UserWarning, match="on the matrices' owners.*share of the state"):
        share = through_a_file({"gram": pair.optimizer.state_dict()["state"][1]["gram"]})
    theirs = pair.reference.state_dict()
    pair.optimizer.load_state_dict(theirs | {"state": theirs["state"] | {1: share}})
    pair.reference.load_state_dict(ours)
    pair.run([3]).check(world.exact[1])


@case
def square_state_that_would_be_saved_wrongly_is_refused(world):
    with pytest.raises(ValueError, match="reorders its columns; shard it along its first two"):
        pair_for(world, [((4, 2, 4, 4), [Shard(2)])], rule=Whitening()).run([0])
    model = fully_shard(nn.Linear(8, 8, device=world.device), mesh=world.meshes.line)
    optimizer = pm.Muon(model.parameters(), rule=Square())
    with pytest.raises(ValueError, match=r"owners it would hold.*full_state_dict\(\)"):
        get_optimizer_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))


@case
def the_examples_rules_resume_under_fsdp2_on_other_ranks(world):
    """Each job saves after two steps, and resumes from what the jobs before it saved."""
    torch.manual_seed(0)
    # In a square matrix, the first gradient determines all of SOAP's eigenvectors.
    layers = nn.Linear(10, 10), nn.Tanh(), nn.Linear(10, 20), nn.Tanh(), nn.Linear(20, 10)
    start = nn.Sequential(*layers).to(world.device, torch.float64)
    cuts = {"0.weight": {}, "2.weight": {"split": 2}, "4.weight": {"split": 2, "split_axis": "in"}}
    batches = torch.randn(4, 48, 10, dtype=torch.float64).to(world.device)

    def build(rule, sharded):
        model = copy.deepcopy(start)
        model = fully_shard(model, mesh=world.meshes.line) if sharded else model
        more = {"refresh_every": 3} if rule.options else {}
        overrides = {name: {"use_muon": True, **cut, **more} for name, cut in cuts.items()}
        return model, pm.Muon.for_model(model, 0.01, rule=rule, overrides=overrides)

    def train(model, optimizer, steps, share=slice(None)):
        for step in steps:
            (model(batches[step, share]) - batches[step, share]).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    share = slice(world.rank, None, world.size)
    for file, name in ("soap.py", "Soap"), ("adamuon.py", "AdaMuon"):
        rule = from_the_examples(file, name)
        train(*(alone := build(rule, sharded=False)), range(4))
        train(*(sharded := build(rule, sharded=True)), range(2), share)
        contents = dict(zip(("model", "optimizer"), get_state_dict(*sharded), strict=True))
        dcp.save(contents, checkpoint_id=world.folder / f"{name}-{world.size}")
        for place in sorted(world.folder.glob(f"{name}-*")):
            model, optimizer = build(rule, sharded=True)
            weights, state = get_state_dict(model, optimizer)
            dcp.load(contents := {"model": weights, "optimizer": state}, checkpoint_id=place)
            set_state_dict(
                model,
                optimizer,
                model_state_dict=contents["model"],
                optim_state_dict=contents["optimizer"],
            )
            train(model, optimizer, [2, 3], share)
            trios = zip(model.parameters(), alone[0].parameters(), start.parameters(), strict=True)
            for ours, theirs, first in trios:
                assert error(whole(ours) - first, theirs - first) < 1e-6, place
