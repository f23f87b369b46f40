import pytest
import torch
from torch import nn

import polarmesh as pm
from polarmesh.ddp.packing import group


@pytest.fixture(scope="module")
def comm():
    with pm.init("gloo") as comm:
        yield comm


@pytest.mark.parametrize(
    ("parameters", "error", "message"),
    [
        (nn.Linear(2, 2), TypeError, "Linear. Pass model.parameters"),
        (nn.Sequential(nn.Linear(2, 2)), TypeError, "parameter 0 is a Linear"),
        (nn.Linear(2, 2).named_parameters(), TypeError, "parameter 0 is a tuple"),
        (iter([]), ValueError, "generator is spent"),
        ([torch.eye(2).to_sparse()], TypeError, "sparse_coo"),
        ([torch.ones(2, device="meta")], ValueError, "no values yet"),
    ],
)
def test_bad_parameters(comm, parameters, error, message):
    with pytest.raises(error, match=message):
        pm.average_gradients(parameters, comm)


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (nn.Linear(2, 2).parameters(), {}, TypeError, "average_gradients"),
        (nn.LazyLinear(2), {}, ValueError, "'weight' has no values yet"),
        (nn.Linear(2, 2), {"bucket_mib": 0}, ValueError, "above 0, not 0"),
        (nn.Linear(2, 2), {"bucket_mib": float("nan")}, ValueError, "not nan"),
        (nn.Linear(2, 2), {"bucket_mib": "25"}, TypeError, "not '25'"),
    ],
)
def test_bad_model_or_option(comm, model, options, error, message):
    with pytest.raises(error, match=message):
        pm.GradientAverager(model, comm, **options)


def test_the_optimizer_must_shard_its_state_over_the_same_comm(comm):
    model = nn.Linear(2, 2)
    with comm.split(0) as other:
        for options, message in (
            ({"comm": comm}, "shard_state=True"),
            ({"comm": other, "shard_state": True}, "same Communicator"),
            ({"comm": "auto", "shard_state": True}, "same Communicator"),
        ):
            with pytest.raises(ValueError, match=message):
                pm.GradientAverager(model, comm, optimizer=pm.Muon(model.parameters(), **options))
    with pytest.raises(TypeError, match="not SGD"):
        pm.GradientAverager(model, comm, optimizer=torch.optim.SGD(model.parameters()))
    with pytest.raises(ValueError, match="Pass it as optimizer"):
        pm.GradientAverager(model, comm, overlap_forward=True)


def test_torchscript_cannot_wait_for_its_weights(comm):
    class Scripted(torch.jit.ScriptModule):  # newer torch has no jit.script
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(2, 2))

    model = nn.Sequential(Scripted())
    optimizer = pm.Muon(model.parameters(), comm=comm, shard_state=True)
    with pytest.raises(ValueError, match="0 is TorchScript"):
        pm.GradientAverager(model, comm, optimizer=optimizer, overlap_forward=True)


def test_a_single_rank_owns_everything(comm):
    model = nn.Linear(2, 2)
    optimizer, before = pm.Muon.for_model(model, comm=comm, shard_state=True), model.weight.clone()
    with pm.GradientAverager(model, comm, optimizer=optimizer, overlap_forward=True) as averager:
        model(torch.ones(2)).sum().backward()
        averager.finish()
        assert model.bias.grad.tolist() == [1, 1]
        optimizer.step()
    assert not torch.equal(model.weight, before)


def test_comm_must_be_a_communicator():
    model = nn.Linear(2, 2)
    with pytest.raises(TypeError, match=r"not NoneType.*polarmesh\.init"):
        pm.GradientAverager(model, None)
    with pytest.raises(TypeError, match=r"not NoneType.*polarmesh\.init"):
        pm.average_gradients(model.parameters(), None)


def test_groups_hold_one_dtype_and_come_in_order_of_completion():
    sizes = [(2, torch.half), (2, torch.float), (2, torch.float), (9, torch.float), (3, torch.half)]
    runs = group([torch.empty(size, dtype=dtype) for size, dtype in sizes], capacity=16)
    assert [[len(tensor) for tensor in run] for run in runs] == [[2, 2], [9], [2, 3]]
