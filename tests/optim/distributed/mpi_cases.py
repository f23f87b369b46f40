"""Replicas without torch.distributed, as under MPI. The reference is one process."""

import math

import multirank
import pytest
import rank_cases
import torch
from optim_helpers import give_gradients, parameters

import polarmesh as pm

CASES = {}
SPECS = [
    ((16, 24), {}), ((24, 8), {"split": 3}), ((5, 8, 16), {}), ((9,), {}), ((), {}),
    ((400, 8), {"use_muon": False}), ((3, 7), {}),
]  # fmt: skip


def case(function):
    CASES[function.__name__] = function
    return function


class Replicas:
    def __init__(self, comm, shard_state, specs=SPECS, dtype=torch.float64, **options):
        self.comm, shapes = comm, [shape for shape, _ in specs]
        self.params, self.twins = (parameters(*shapes, dtype=dtype) for _ in range(2))
        ours, theirs = (
            [{"params": [p], **own} for p, (_, own) in zip(side, specs, strict=True)]
            for side in (self.params, self.twins)
        )
        self.optimizer = pm.Muon(ours, 0.05, comm=comm, shard_state=shard_state, **options)
        self.reference = pm.Muon(theirs, 0.05, **options)

    def run(self, steps, spoil=lambda: None):
        for step in steps:
            give_gradients(self.params, step), give_gradients(self.twins, step)
            spoil()
            self.optimizer.step()
            self.reference.step()
        return self

    def check(self, tolerance=1e-10):
        torch.testing.assert_close(self.params, self.twins, rtol=0, atol=tolerance)
        flat = torch.cat([p.detach().flatten() for p in self.params])
        assert (self.comm.all_gather(flat[None]) == flat).all(), "the ranks hold different bits"


def is_last(comm):
    return comm.rank == comm.size - 1


@case
def sharded_state_steps_as_one_process(comm):
    for rule in "muon", "normuon", "dion2":
        replicas = Replicas(comm, True, rule=rule, max_grad_norm=3.0).run(range(3))
        replicas.check()
        held = sum(t.nbytes for own in replicas.optimizer.state.values() for t in own.values())
        assert held < 1.2 / comm.size * replicas.reference.plan().state_bytes[0]
    # MPI has no type for these, and a weight may round the other way.
    Replicas(comm, True, dtype=torch.bfloat16, state_bits=8).run(range(2)).check(2**-7)


@case
def sharded_state_moves_to_one_process_and_back(comm):
    replicas = Replicas(comm, True, rule="normuon").run([0])
    own, whole = replicas.optimizer.state_dict(), replicas.optimizer.full_state_dict()
    with pytest.raises(ValueError, match=r"one rank's shard.*full_state_dict"):
        replicas.reference.load_state_dict(own)
    replicas.optimizer.load_state_dict(replicas.reference.state_dict())
    replicas.reference.load_state_dict(whole)
    replicas.run([1]).check()


@case
def a_gradient_that_is_missing_or_not_finite_on_one_rank_is_skipped_on_all(comm):
    for shard_state in False, True:
        replicas = Replicas(comm, shard_state).run([0])

        def spoil(replicas=replicas):
            for side in [replicas.twins, replicas.params][: 1 + is_last(comm)]:
                side[0].grad[0, 0], side[5].grad[0, 0] = math.nan, math.inf
                side[3].grad = side[6].grad = None

        replicas.run([1], spoil).run([2]).check()
        assert replicas.optimizer.skipped_steps() == {f"group{k}.param0": 1 for k in (0, 3, 5, 6)}


@case
def ranks_that_differ_from_the_start_all_get_the_same_error(comm):
    ours, last = [((8, 8), {})], comm.size - 1
    for theirs, sharded, message in (
        ([((8, 9), {})], False, rf"plans differ.*\(8, 8\).*rank {last} has .*\(8, 9\)"),
        (ours * 2, False, f"has nothing more, where rank {last} has"),
        ([((8, 8), {"lr": 0.5})], False, f"options differ.*{last} has lr=0.5"),
        (ours, True, f"plans differ.*{last} has shard_state=True"),
    ):
        replicas = Replicas(comm, sharded and is_last(comm), theirs if is_last(comm) else ours)
        with pytest.raises(pm.CommunicationError, match=message):
            replicas.run([0])
        assert all(map(torch.equal, replicas.params, replicas.twins))


def frozen(replicas):
    replicas.params[0].requires_grad_(False)
    return lambda: replicas.params[0].requires_grad_(True)


def faster(replicas):
    replicas.optimizer.param_groups[1]["lr"] = 0.5
    return lambda: replicas.optimizer.param_groups[1].update(lr=0.05)


def grown(replicas):
    replicas.optimizer.add_param_group({"params": parameters((6, 5), dtype=torch.float64)})
    return replicas.optimizer.param_groups.pop


@case
def a_difference_after_many_steady_steps_is_the_same_error_on_all_and_changes_nothing(comm):
    last = f"rank {comm.size - 1}"
    for shard_state in False, True:
        # Past the steps at which the optimizer compares the replicas and looks its plan over.
        replicas = Replicas(comm, shard_state, [SPECS[6], SPECS[3]]).run(range(105))
        for change, message in (
            (frozen, f"plans differ.*{last} has .*frozen"),
            (faster, f"options differ.*{last} has lr=0.5"),
            (grown, rf"plans differ.*{last} has .*\(6, 5\)"),
        ):
            undo = change(replicas) if is_last(comm) else lambda: None
            with pytest.raises(pm.CommunicationError, match=message):
                replicas.run([105])
            undo()
            replicas.check()
            replicas.run([106, 107]).check()
        assert not replicas.optimizer.skipped_steps()


if __name__ == "__main__":
    with pm.init(multirank.backend(), timeout=60.0, device="cpu") as world:
        rank_cases.run_all(CASES, world, world.barrier)
