"""The cases of gradient averaging. Every rank of a job runs them all and prints what failed.

The reference is always plain autograd in this process, over the batches of all the ranks.
"""

import contextlib
import copy
import gc
import itertools
import sys
import threading
import warnings

import multirank
import psutil
import pytest
import rank_cases
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import polarmesh as pm
from polarmesh.ddp import schedule

CASES = {}
SMALL_BUCKETS = 168 / 2**20  # one layer each


class World:
    def __init__(self, comm, device):
        self.comm, self.device = comm, device
        self.rank, self.size = comm.rank, comm.size

    def build(self, make):
        torch.manual_seed(0)
        return make().to(self.device)

    def batch(self, rank, step=0, shape=(4, 6)):
        generator = torch.Generator().manual_seed(1000 * step + rank)
        return torch.randn(shape, generator=generator).to(self.device)

    def averager(self, model, **options):
        return pm.GradientAverager(model, self.comm, bucket_mib=SMALL_BUCKETS, **options)

    def check_identical(self, tensors):
        flat = torch.cat([t.detach().to_dense().flatten().view(torch.uint8) for t in tensors])
        everyone = self.comm.all_gather(flat[None])
        assert (everyone == flat).all(), "the ranks hold different bits"

    def expected(self, model, loss, step=0):
        """Each parameter's mean gradient, in double precision, and the largest single share."""
        twin = copy.deepcopy(model)
        shares = [[] for _ in twin.parameters()]
        for rank in range(self.size):
            twin.zero_grad()
            loss(twin, rank, step)
            for found, parameter in zip(shares, twin.parameters(), strict=True):
                if parameter.grad is not None:
                    wide = torch.promote_types(parameter.dtype, torch.float64)
                    found.append(parameter.grad.to_dense().cpu().to(wide))
        return [
            (sum(found) / self.size, torch.stack(found).abs().amax(0)) if found else (None, None)
            for found in shares
        ]

    def check(self, model, expected):
        for (name, parameter), (mean, scale) in zip(
            model.named_parameters(), expected, strict=True
        ):
            if mean is None:
                assert parameter.grad is None, name
                continue
            assert parameter.grad.dtype == parameter.dtype, name
            # One rounding for each rank's share, at the size of the largest.
            bound = self.size * torch.finfo(parameter.dtype).eps * scale
            assert ((parameter.grad.to_dense().cpu() - mean).abs() <= bound).all(), name
        self.check_identical([p.grad for p in model.parameters() if p.grad is not None])

    def run(self, make, backward, steps=3, set_to_none=True):
        """Check both ways of averaging. `backward(model, rank, step)` computes the gradients."""
        models = [self.build(make), self.build(make)]
        with self.averager(models[1]) as averager:
            ways = [
                lambda: pm.average_gradients(models[0].parameters(), self.comm),
                averager.finish,
            ]
            for step in range(steps):
                expected = self.expected(models[0], backward, step)
                for model, average in zip(models, ways, strict=True):
                    model.zero_grad(set_to_none)
                    backward(model, self.rank, step)
                    average()
                    self.check(model, expected)
        return models, averager

    def simple_backward(self, model, rank, step):
        model(self.batch(rank, step)).square().mean().backward()


def case(function):
    CASES[function.__name__] = function
    return function


def mlp():
    return nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(6, 6), nn.Tanh())))


def layers():
    return nn.ModuleList(nn.Linear(6, 6) for _ in range(4))


def through(model, indices, x):
    for index in indices:
        x = model[index](x).tanh()
    return x


@case
def training_follows_one_process_on_the_joined_batch(world):
    torch.manual_seed(world.rank)  # the averager must bring the weights together
    model, alone = mlp().to(world.device), world.build(mlp)
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.5, momentum=0.9) for m in (model, alone)]
    with world.averager(model) as averager:
        for step in range(5):
            world.simple_backward(model, world.rank, step)
            averager.finish()
            joined = torch.cat([world.batch(rank, step) for rank in range(world.size)])
            alone(joined).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), alone.state_dict())
    world.check_identical(model.parameters())


@case
def gradients_zeroed_in_place(world):
    _, averager = world.run(mlp, world.simple_backward, steps=5, set_to_none=False)
    assert averager.overlap


@case
def kept_gradients_are_not_overwritten(world):
    model, kept = world.build(mlp), []
    with world.averager(model) as averager:
        for step in range(5):
            model.zero_grad()
            expected = world.expected(model, world.simple_backward, step)
            world.simple_backward(model, world.rank, step)
            averager.finish()
            world.check(model, expected)
            kept.append((model[2].weight.grad.detach()[1:], model[2].weight.grad[1:].clone()))
    assert all(torch.equal(alias, value) for alias, value in kept)


@case
def buckets_start_during_backward_and_reuse_their_memory(world):
    """The layers run in the opposite order to their definition, and one is never used."""
    model, started, addresses = world.build(layers), [], set()
    original = pm.Communicator.all_reduce

    def counting(self, *args, **kwargs):
        started.append(1)
        return original(self, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch, world.averager(model) as averager:
        patch.setattr(pm.Communicator, "all_reduce", counting)
        for step in range(4):
            model.zero_grad()
            started.clear()
            with averager.no_sync():
                through(model, [2, 1, 0], world.batch(world.rank)).sum().backward()
                averager.finish()
            assert not started
            seen = []
            hidden = through(model, [2], world.batch(world.rank))
            hidden.register_hook(lambda _, seen=seen: seen.append(len(started)))
            through(model, [1, 0], hidden).sum().backward()
            averager.finish()
            if step and world.size > 1:
                assert seen == [2]
                addresses.add(model[1].weight.grad.data_ptr())
    assert len(addresses) <= 1


@case
def no_sync_accumulates(world):
    def backward(model, rank, step):
        for part in range(2 + rank):  # the ranks need not accumulate equally often
            world.simple_backward(model, rank, 10 * step + part)

    model = world.build(mlp)
    with world.averager(model) as averager:
        for step in range(3):
            model.zero_grad()
            with averager.no_sync():
                for part in range(1 + world.rank):
                    world.simple_backward(model, world.rank, 10 * step + part)
            world.simple_backward(model, world.rank, 10 * step + 1 + world.rank)
            averager.finish()
            world.check(model, world.expected(model, backward, step))
        assert averager.overlap


@case
def second_backward_without_no_sync_on_one_rank(world):
    def backward(model, rank, step):
        for part in range(2 if rank == world.size - 1 else 1):
            world.simple_backward(model, rank, 10 * step + part)

    _, averager = world.run(mlp, backward)
    assert averager.overlap == (world.size == 1)


@case
def second_backward_in_a_later_step_is_right_or_an_error(world):
    def backward(model, rank, step):
        for part in range(2 if step == 2 else 1):
            world.simple_backward(model, rank, 10 * step + part)

    if schedule.reading_is_free(world.comm) or world.size == 1:
        world.run(mlp, backward)
        return
    for overlap in (True, False):
        model = world.build(mlp)
        with world.averager(model, overlap=overlap) as averager:
            for step in range(3):
                model.zero_grad()
                backward(model, world.rank, step)
                if overlap and step == 2:
                    with pytest.raises(pm.PolarmeshError, match="overlap=False"):
                        averager.finish()
                else:
                    averager.finish()
                    world.check(model, world.expected(model, backward, step))


@case
def gradients_edited_behind_autograd_before_finish(world):
    def backward(model, rank, step):
        world.simple_backward(model, rank, step)
        for parameter in model.parameters():  # as GradScaler.unscale_ does
            parameter.grad.data.mul_(0.25)

    world.run(mlp, backward)


@case
def an_edit_through_data_in_a_later_step_is_right_or_an_error(world):
    def in_place(gradient):
        gradient.data.neg_()

    def by_assignment(gradient):
        gradient.data = -gradient.data

    def only_reading(gradient):
        assert type(copy.deepcopy(gradient)) is type(gradient.data * 1) is torch.Tensor

    for edit in in_place, by_assignment, only_reading:

        def backward(model, rank, step, edit=edit):
            world.simple_backward(model, rank, step)
            if step == 3:
                edit(list(model.parameters())[-1].grad)

        if edit is only_reading or schedule.reading_is_free(world.comm) or world.size == 1:
            models, averager = world.run(mlp, backward, steps=4)
            assert averager.overlap == (edit is only_reading or world.size == 1)
            assert {type(p.grad) for p in models[1].parameters()} == {torch.Tensor}
        else:
            with pytest.raises(pm.PolarmeshError, match="overlap=False"):
                world.run(mlp, backward, steps=4)


@case
def mixed_dtypes(world):
    dtypes = [torch.float32, torch.bfloat16, torch.float64, torch.float16, torch.complex64] * 2

    def make():
        return nn.ParameterList(torch.ones(5, 7, dtype=dtype) for dtype in dtypes)

    def backward(model, rank, step):
        for index, parameter in enumerate(model):
            weights = 1 + world.batch(rank, 20 * step + index, (5, 7)).abs()
            if parameter.is_complex():
                weights = weights * (1 + 2j)
            parameter.backward(weights.to(parameter.dtype))

    world.run(make, backward)


@case
def fp16_does_not_overflow(world):
    def backward(model, rank, step):
        model[0].backward(torch.tensor([40000, -60000, 1], device=world.device).half())

    models, _ = world.run(lambda: nn.ParameterList([torch.ones(3).half()]), backward)
    assert all(model[0].grad.isfinite().all() for model in models)


@case
def fp16_does_not_underflow(world):
    smallest = torch.full((3,), 2.0**-24, device=world.device).half()
    models, _ = world.run(
        lambda: nn.ParameterList([torch.ones(3).half()]),
        lambda model, *_: model[0].backward(smallest),
    )
    assert all(torch.equal(model[0].grad, smallest) for model in models)


@case
def infinity_on_one_rank_reaches_all(world):
    """GradScaler skips a step on all ranks or none only because of this."""
    model = world.build(mlp)
    with world.averager(model) as averager:
        for _ in range(2):
            model.zero_grad()
            loss = model(world.batch(world.rank)).sum()
            (loss * (torch.inf if world.rank == 0 else 1.0)).backward()
            averager.finish()
            assert not any(p.grad.isfinite().any() for p in model.parameters())
        assert averager.overlap


@case
def tied_weights(world):
    def make():
        model = mlp()
        model[6].weight = model[0].weight
        return model

    world.run(make, world.simple_backward)


@case
def parameters_unused_on_some_or_all_ranks(world):
    def backward(model, rank, step):
        used = [[0, 1 + (rank + step) % 2], [3], [0, 1, 2, 3][: rank + 1], [0, 1, 2, 3]][step]
        through(model, used, world.batch(rank, step)).sum().backward()

    world.run(layers, backward, steps=4)


@case
def a_rank_without_a_backward_pass(world):
    def backward(model, rank, step):
        if world.size == 1 or rank != step % world.size:
            world.simple_backward(model, rank, step)

    world.run(mlp, backward)


@case
def each_rank_runs_the_layers_in_its_own_order(world):
    def backward(model, rank, step):
        order = torch.randperm(4, generator=torch.Generator().manual_seed(7 * step + rank))
        through(model, order.tolist(), world.batch(rank, step)).sum().backward()

    world.run(layers, backward)


@case
def users_collective_between_backward_and_finish(world):
    def backward(model, rank, step):
        # NCCL itself does not allow two communicators to be used in different orders.
        depth = 4 if rank or world.comm.backend == "nccl" else 1
        through(model, range(depth), world.batch(rank, step)).sum().backward()

    model = world.build(layers)
    with world.averager(model) as averager:
        backward(model, world.rank, 0)
        count = torch.ones(1, device=world.device)
        world.comm.all_reduce(count)
        averager.finish()
    assert count.item() == world.size
    world.check(model, world.expected(model, backward))


@case
def activation_checkpointing(world):
    for reentrant in (False, True):
        for order in ([0, 1, 2, 3], [0, 3, 1, 2, 3]):  # the second shares a layer

            def backward(model, rank, step, reentrant=reentrant, order=order):
                x = world.batch(rank, step).requires_grad_()
                for index in order:
                    x = checkpoint(through, model, [index], x, use_reentrant=reentrant)
                x.sum().backward()

            _, averager = world.run(layers, backward)
            assert averager.overlap or (reentrant and len(order) == 5)


@case
def sparse_gradients_stay_sparse(world):
    def make():
        tables = [nn.Embedding(9, 6, sparse=True) for _ in range(2)]
        return nn.ModuleList([*tables, nn.Linear(6, 6)])

    def backward(model, rank, step):
        rows = torch.tensor([1, 2 + rank, 8][: 3 - rank % 2], device=world.device)
        x = world.batch(rank, step)[: len(rows)]
        model[2](x if step == 1 and rank == 1 else x * model[0](rows)).sum().backward()

    models, _ = world.run(make, backward)
    assert all(model[0].weight.grad.is_sparse for model in models)


@case
def gradient_sparse_on_one_rank_and_dense_on_another(world):
    def backward(model, rank, step):
        rows = torch.tensor([1, 2 + rank], device=world.device)
        for weight in model.parameters():
            found = nn.functional.embedding(rows, weight, sparse=rank == 0)
            (found * world.batch(rank, step)[:2]).sum().backward()

    def make():
        return nn.ModuleList([nn.Embedding(9, 6, sparse=True), nn.Embedding(9, 6)])

    world.run(make, backward)


@case
def odd_shapes_and_strides(world):
    def make():
        images = torch.ones(2, 3, 4, 5)
        if world.rank == 0:
            images = images.to(memory_format=torch.channels_last)
        return nn.ParameterList([torch.ones(()), torch.ones(0, 3), torch.ones(9, 7).T, images])

    def backward(model, rank, step):
        for parameter in model:
            parameter.backward(world.batch(rank, step, parameter.shape))

    models, _ = world.run(make, backward)
    assert all(p.grad.stride() == p.stride() for model in models for p in model if p.numel())


@case
def layers_frozen_unfrozen_and_replaced(world):
    model = world.build(mlp)
    model[0].requires_grad_(False)
    with world.averager(model) as averager:
        for step in range(7):
            if step == 2:
                model[0].requires_grad_(True)
            if step == 3:
                model[4].requires_grad_(False)
            if step == 4:
                model[6] = world.build(lambda: nn.Linear(6, 2))
            model.zero_grad()
            world.simple_backward(model, world.rank, step)
            averager.finish()
            world.check(model, world.expected(model, world.simple_backward, step))


@case
def buffers_follow_rank_0(world):
    def make():
        return nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6))

    for shared in (True, False):
        model, twin = world.build(make), world.build(make)
        model[1].running_mean += world.rank
        with world.averager(model, broadcast_buffers=shared) as averager:
            world.simple_backward(model, world.rank, 0)
            averager.finish()
        twin(world.batch(0 if shared else world.rank))
        assert torch.equal(model[1].running_mean, twin[1].running_mean)


@case
def differing_models_give_every_rank_the_same_error(world):
    if world.size == 1:
        return
    last = world.size - 1
    variants = [
        (nn.Linear(4, 6), r"\(4, 6\).*rank \d has .*\(6, 4\)"),
        (nn.Linear(6, 4).double(), r"float32.*rank \d has .*float64"),
        (nn.Linear(6, 4, bias=False), r"\(4,\).*rank \d has nothing more"),
    ]
    for odd, message in variants:
        model = (odd if world.rank == last else nn.Linear(6, 4)).to(world.device)
        with pytest.raises(pm.CommunicationError, match=message):
            world.averager(model)
        with pytest.raises(pm.CommunicationError, match=message):
            pm.average_gradients(model.parameters(), world.comm)
    with pytest.raises(pm.CommunicationError, match=r"'0\.weight'.*not trainable"):
        world.averager(world.build(mlp).requires_grad_(world.rank != last))
    with pytest.raises(pm.CommunicationError, match="bucket_mib=1,"):
        pm.GradientAverager(world.build(mlp), world.comm, bucket_mib=1 + world.rank)


@case
def forgotten_finish_stops_the_optimizer(world):
    model, other = world.build(mlp), world.build(mlp)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with world.averager(model) as averager:
        world.simple_backward(model, world.rank, 0)
        with pytest.raises(pm.PolarmeshError, match=r"SGD\.step\(\).*averager\.finish\(\)"):
            optimizer.step()
        torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)
        world.simple_backward(other, 0, 0)
        torch.optim.SGD(other.parameters(), lr=0.1).step()  # not this averager's business
        averager.finish()
        optimizer.step()
    world.check_identical(model.parameters())


@case
def forgotten_finish_in_a_closure(world):
    model = world.build(mlp)
    # A fused step leaves no trace in the weights' version counters.
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with world.averager(model) as averager:
        optimizer.step(lambda: (world.simple_backward(model, world.rank, 0), averager.finish()))
        world.check_identical(model.parameters())
        optimizer.zero_grad()
        with pytest.raises(pm.PolarmeshError, match=r"AdamW\.step\(\).*averager\.finish\(\)"):
            optimizer.step(lambda: world.simple_backward(model, world.rank, 1))


@case
def a_frozen_parameter_that_is_added_gets_rank_0s_values(world):
    model = world.build(mlp)
    with world.averager(model) as averager:
        for step in range(3):  # added, then replaced twice
            values = next(model.parameters()).new_full((3,), world.rank + step)
            model.table = torch.nn.Parameter(values, requires_grad=False)
            world.simple_backward(model, world.rank, step)
            averager.finish()
            assert model.table.tolist() == [step] * 3
            assert model.table.grad is None
            model.zero_grad()


@case
def forgotten_finish_with_an_update_by_hand(world):
    model = world.build(mlp)
    with world.averager(model):
        world.simple_backward(model, world.rank, 0)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= parameter.grad
        model.zero_grad()
        with pytest.raises(RuntimeError, match="never averaged"):
            world.simple_backward(model, world.rank, 1)


@case
def forgotten_finish_with_an_update_through_data(world):
    def zero_through_data(model):
        for parameter in model.parameters():
            parameter.grad.data.zero_()

    def zero_in_place(model):
        model.zero_grad(set_to_none=False)

    for reset, good_steps in (nn.Module.zero_grad, 2), (zero_in_place, 2), (zero_through_data, 0):
        model = world.build(mlp)
        with world.averager(model, overlap=False) as averager:
            for step in range(good_steps + 1):
                world.simple_backward(model, world.rank, step)
                reset(model)  # A batch may be thrown away, as long as the weights stay.
                world.simple_backward(model, world.rank, step)
                if step < good_steps:
                    averager.finish()
                for parameter in model.parameters():
                    parameter.data -= 0.1 * parameter.grad.data
                reset(model)
            with pytest.raises(RuntimeError, match="never averaged"):
                world.simple_backward(model, world.rank, 9)


@case
def closed_or_dropped_averager_lets_go(world):
    model = world.build(mlp)
    averager = world.averager(model)
    averager.close()
    averager.close()
    with pytest.raises(pm.PolarmeshError, match="closed"):
        averager.finish()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        world.averager(model)
        gc.collect()
    assert any("dropped" in str(warning.message) for warning in caught) == (world.size > 1)
    world.simple_backward(model, world.rank, 0)
    torch.optim.SGD(model.parameters(), lr=0.1).step()


@case
def averagers_that_are_never_closed_do_not_pile_up(world):
    if world.size == 1 or "split" in vars(world.comm):
        return
    model, process, in_use = world.build(mlp), psutil.Process(), []
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(6):
            averager = world.averager(model)
            model.zero_grad()
            expected = world.expected(model, world.simple_backward)
            world.simple_backward(model, world.rank, 0)
            averager.finish()
            world.check(model, expected)
            in_use.append((threading.active_count(), process.num_fds()))
        averager.close()
    assert all(last <= earlier for earlier, last in zip(in_use[2], in_use[-1], strict=True)), in_use
    assert [each.category for each in caught if "close()" in str(each)] == [ResourceWarning] * 5


@case
def model_converted_after_the_averager_was_made(world):
    if world.size == 1:
        return
    model = world.build(mlp)
    with world.averager(model, overlap=False) as averager:
        model.double()(world.batch(world.rank).double()).sum().backward()
        with pytest.raises(ValueError, match=r"is now torch\.float64"):
            averager.finish()


@case
def streams_and_no_waiting_for_the_gpu(world):
    if world.device.type != "cuda":
        return
    side = torch.cuda.Stream()

    def backward(model, rank, step):
        x = through(model, [0, 1], world.batch(rank, step))
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = through(model, [2, 3], x)
            y.register_hook(lambda _: torch.cuda._sleep(20_000_000))  # makes these gradients late
        torch.cuda.current_stream().wait_stream(side)
        y.sum().backward()
        torch.cuda.current_stream().wait_stream(side)

    world.run(layers, backward)
    if world.comm.backend != "nccl":
        return
    model, x = world.build(mlp), world.batch(world.rank)
    with world.averager(model) as averager:
        try:
            for step in range(4):
                torch.cuda.set_sync_debug_mode("error" if step >= 2 else "default")
                model.zero_grad()
                model(x).square().mean().backward()
                averager.finish()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    world.check(model, world.expected(model, world.simple_backward))


def share_one_split(comm):
    """Give all later averagers the same communicator, since NCCL is slow to make one."""

    class KeptOpen(pm.Communicator):
        def __exit__(self, *exception):
            pass

        close = __exit__

    shared = comm.split(0)
    shared.__class__ = KeptOpen
    comm.split = lambda color: shared
    return shared


def main():
    device, check = sys.argv[1], sys.argv[2] == "check"
    if not check:  # as NCCL runs by default, so that its logic is tested without a GPU too
        schedule.reading_is_free = lambda comm: False
    with pm.init(multirank.backend(), timeout=60.0, check=check, device=device) as comm:
        finished = itertools.count(1)

        def between_cases():
            comm.barrier()
            if next(finished) == 2 and not check:
                stack.callback(pm.Communicator.close, share_one_split(comm))

        with contextlib.ExitStack() as stack:
            rank_cases.run_all(CASES, World(comm, torch.device(device)), between_cases)


if __name__ == "__main__":
    main()
