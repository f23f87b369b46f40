"""Files that each release wrote open whole, and continue to the values that it reached."""

import itertools
import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from api import stored, stored_format2, stored_format3, stored_narrow, stored_programs
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)

import polarmesh as pm
from polarmesh.optim.state import formats
from polarmesh.train import checkpoint

FIRST = Path(__file__).with_name("released")
SECOND = FIRST / "c2c2e43"
FORMAT2 = FIRST / "format2"
FORMAT3 = FIRST / "format3"
NARROW = FIRST / "25b7c03"
# Room for another processor's fp32 rounding. A step moves a weight by about 1e-2.
ROUNDING = {"rtol": 0, "atol": 1e-5}
every_checkpoint = pytest.mark.parametrize(
    "release", [FIRST, SECOND, FORMAT2], ids=["5736475", "c2c2e43", "format2"], indirect=True
)


@pytest.fixture(scope="module", params=[FIRST, SECOND], ids=["5736475", "c2c2e43"])
def release(request):
    return request.param


@pytest.fixture(scope="module")
def expected(release):
    return torch.load(release / "expected.pt")


@pytest.fixture(scope="module")
def saved(release):
    return torch.load(release / "state_dict.pt")


def from_state_dict(release, saved):
    model, optimizer = stored.build()
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    return optimizer


def from_pickle(release, saved):
    return torch.load(release / "pickled_optimizer.pt", weights_only=False)


@pytest.mark.parametrize("load", [from_state_dict, from_pickle])
def test_optimizer(load, release, saved, expected):
    optimizer = load(release, saved)

    now, then = optimizer.state_dict(), saved["optimizer"]
    torch.testing.assert_close(now["state"], then["state"], rtol=0, atol=0)
    for ours, theirs in zip(now["param_groups"], then["param_groups"], strict=True):
        ours = formats.unpacked(ours)  # A group with 16-bit weights now records its width.
        assert {key: ours[key] for key in theirs} == theirs | {"state_format": 3}
    plan = optimizer.plan()
    assert plan["attention.in_proj_weight"].matrices == ((4, 8),) * 6
    assert [plan[f"narrow.{name}"].algorithm for name in ("weight", "bias")] == ["muon", "adamw"]
    assert (
        sum(bool(state.get("residual", torch.zeros(())).any()) for state in now["state"].values())
        == 2
    )

    weights = stored.advance(optimizer, expected["gradients"])
    torch.testing.assert_close(weights, expected["weights"], **ROUNDING)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_distributed_checkpoint():
    model, optimizer = stored.build()
    weights, moments = get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": moments}

    dcp.load(state, checkpoint_id=SECOND / "distributed")
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state["optimizer"])

    expected = torch.load(SECOND / "expected.pt")
    reached = stored.advance(optimizer, expected["gradients"])
    torch.testing.assert_close(reached, expected["weights"], **ROUNDING)


def check_state(optimizer, saved):
    now, then = optimizer.state_dict()["state"], saved["optimizer"]["state"]
    torch.testing.assert_close(now, then, rtol=0, atol=0, check_dtype=False)


def load_whole(model, optimizer, saved, folder):
    """From the folder of torch.distributed.checkpoint if there is one, and else from `saved`."""
    if folder:
        state = get_optimizer_state_dict(model, optimizer)
        dcp.load(state, checkpoint_id=folder)
        set_optimizer_state_dict(model, optimizer, state)
    else:
        optimizer.load_state_dict(saved["optimizer"])
    model.load_state_dict(saved["model"])
    check_state(optimizer, saved)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("distributed", [False, True])
def test_optimizer_state_of_format_2(distributed):
    saved = torch.load(FORMAT2 / "state_dict.pt")
    assert [group["state_format"] for group in saved["optimizer"]["param_groups"]] == [2] * 4
    model, optimizer = stored_format2.build(state_bits=32)  # as the stored run went on
    optimizer.param_groups[0]["rule"] = pm.rules.NorMuon(0.1, "long_side")  # the file has beta2

    load_whole(model, optimizer, saved, FORMAT2 / "distributed" if distributed else None)

    reached = stored.advance(optimizer, saved["gradients"])
    torch.testing.assert_close(reached, saved["weights"], **ROUNDING)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("form", ["state dict", "distributed", "pickle"])
def test_optimizer_state_of_format_3(form):
    saved = torch.load(FORMAT3 / "state_dict.pt")
    model, optimizer = stored_format3.build()

    if form == "pickle":
        optimizer = from_pickle(FORMAT3, saved)
    else:
        load_whole(model, optimizer, saved, form == "distributed" and FORMAT3 / form)

    reached = stored.advance(optimizer, saved["gradients"])
    torch.testing.assert_close(reached, saved["weights"], **ROUNDING)


def test_a_ranks_share_of_the_state():
    saved = torch.load(FORMAT2 / "state_dict.pt")

    with stored_format2.second_of_two_ranks() as optimizer:
        optimizer.load_state_dict(saved["share"])
        now = optimizer.state_dict()["state"]

    assert torch.equal(now[0]["variance"].part, saved["optimizer"]["state"][0]["variance"][1:])
    for index, own in saved["share"]["state"].items():
        for key, then in own.items():
            ours = now[index][key]
            assert torch.equal(*((ours.part, then["part"]) if ours.ndim else (ours, then)))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("goes_on_wide", [True, False])
@pytest.mark.parametrize("form", ["state dict", "pickle", "distributed"])
@pytest.mark.parametrize("bits", [16, 8])
def test_narrow_state(bits, form, goes_on_wide):
    folder = NARROW / f"{bits}-bits"
    saved = torch.load(folder / "state_dict.pt")
    model, optimizer = stored_narrow.build(bits)

    if form == "pickle":
        optimizer = torch.load(folder / "pickled_optimizer.pt", weights_only=False)
        check_state(optimizer, saved)
    else:
        load_whole(model, optimizer, saved, folder / form if form == "distributed" else None)

    for group in optimizer.param_groups:
        group["state_bits"] = 32 if goes_on_wide else bits
    stored.advance(optimizer, saved["gradients"][:-1])
    for group in optimizer.param_groups:
        group["state_bits"] = 32
    reached = stored.advance(optimizer, saved["gradients"][-1:])
    # Two steps move a weight by up to 0.04.
    tolerance = ROUNDING if goes_on_wide else {"rtol": 0, "atol": 1e-3}
    torch.testing.assert_close(reached, saved["weights"], **tolerance)


@pytest.mark.filterwarnings("error", "ignore:torch.distributed is")
@pytest.mark.parametrize("program", stored_programs.PROGRAMS)
@pytest.mark.parametrize(
    ("form", "option", "is_folder"),
    [
        *itertools.product(stored_programs.FORMS, [None, "cpu_offload"], [True, False]),
        *itertools.product(["nested"], ["full_state_dict"], [True, False]),
    ],
)
def test_a_program_resumes_unchanged_under_torchs_options(program, form, option, is_folder):
    folder, run = stored_programs.RELEASED / program, stored_programs.Run(program)
    options = stored_programs.FORMS[form] | ({option: True} if option else {})
    saved = torch.load(folder / "saved.pt")

    state = saved[form]
    if is_folder:
        dcp.load(state := run.state(**options), checkpoint_id=folder / form)
    run.load(state, **options)

    run.check_goes_on_as(saved)


def promised_part(now, then):
    """`now` without the keys that a later release has added."""
    if isinstance(then, dict):
        return {key: promised_part(now[key], value) for key, value in then.items()}
    if isinstance(then, list):
        return [promised_part(*pair) for pair in zip(now, then, strict=True)]
    return pytest.approx(now, rel=1e-9) if isinstance(then, float) else now


@pytest.mark.parametrize("name", ["recording", "job.yaml"])
def test_samples(name):
    then = json.loads((SECOND / "figures.json").read_text())[name]

    assert promised_part(stored.figures(SECOND / name), then) == then


def test_schedule(release, expected):
    text = (release / "schedule.json").read_text()

    schedule = pm.Schedule.from_json(text)

    assert json.loads(schedule.to_json()) == json.loads(text) | {"format": 2, "deflation": None}
    result = pm.orthogonalize(expected["matrix"], schedule)
    torch.testing.assert_close(result, expected["orthogonalized"], rtol=0, atol=1e-10)


@every_checkpoint
def test_checkpoint_opens_whole(release):
    raw = torch.load(release / "checkpoint.pt")

    opened, _ = checkpoint.load(release / "checkpoint.pt")

    del raw["format"], raw["version"]
    assert raw.pop("settings").items() <= vars(opened.settings).items()
    torch.testing.assert_close(opened.model, raw.pop("model"), rtol=0, atol=0)
    state = raw.pop("optimizer")["state"]
    torch.testing.assert_close(opened.optimizer["state"], state, rtol=0, atol=0)
    assert raw == {name: getattr(opened, name) for name in raw}


@every_checkpoint
def test_training_resumes(release, tmp_path, expected):
    shutil.copy(release / "checkpoint.pt", tmp_path)

    summary, last = stored.train(tmp_path, "--resume", "--steps", "6")

    assert (summary["resumed_from_step"], summary["step"]) == (3, 6)
    losses = {name: summary[name] for name in expected["losses"]}
    torch.testing.assert_close(losses, expected["losses"], **ROUNDING)
    torch.testing.assert_close(last.model, expected["trained"], **ROUNDING)
