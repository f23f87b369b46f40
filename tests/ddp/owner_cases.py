"""The cases of averaging on the owners alone. Every rank of a job runs them all.

The reference is one process, which runs the batches of all the ranks.
"""

import contextlib
import copy
import io
import math
import sys
from unittest import mock

import interpreter
import multirank
import psutil
import pytest
import rank_cases
import torch
import torch.distributed as dist
import traffic
from cases import share_one_split
from torch import nn

import polarmesh as pm
from polarmesh.comm.operations import Operations
from polarmesh.ddp import owner_bucket, schedule
from polarmesh.optim.ranks import broadcasts, consistency

CASES = {}
WORDS, WIDTH = 200, 8


def case(function):
    CASES[function.__name__] = function
    return function


class Model(nn.Module):
    """The embedding and the experts are divided among ranks, and the scalar has no owner."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, 2, bias=False)  # never calls its out_proj
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.conv = nn.Conv2d(WIDTH, WIDTH, 2).to(memory_format=torch.channels_last)
        self.experts = nn.Parameter(torch.randn(5, WIDTH, WIDTH) / 3)
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens, layers=None):
        early = self.layers[2].weight.detach().tanh().sum(0)  # before that layer's own forward
        x = self.embed(tokens) + early
        x = x + self.attention(x, x, x)[0]
        for index in range(len(self.layers)) if layers is None else layers:
            x = x + self.layers[index](x).tanh()
        x = x + self.conv(x.T.reshape(1, WIDTH, 4, -1)).mean((2, 3))
        x = x + (x @ self.experts).tanh().mean(0)
        return nn.functional.cross_entropy(self.head(self.gain * x.tanh()), tokens.roll(1))


class World:
    def __init__(self, comm, backend):
        self.comm, self.device, self.backend = comm, comm.device, backend
        self.rank, self.size, self.is_last = comm.rank, comm.size, comm.rank == comm.size - 1
        on_kernels = self.device.type == "cuda" or backend == "triton"
        self.dtype, self.tolerance = (
            (torch.float32, 1.5e-2) if on_kernels else (torch.float64, 1e-9)
        )

    def tokens(self, rank, step):
        generator = torch.Generator().manual_seed(1000 * step + rank)
        return torch.randint(WORDS, (32,), generator=generator).to(self.device)

    def check_identical(self, tensors):
        flat = torch.cat([t.detach().flatten().view(torch.uint8) for t in tensors])
        assert (self.comm.all_gather(flat[None]) == flat).all(), "the ranks hold different bits"


class Run(contextlib.AbstractContextManager):
    """A replica with its averager, and beside it the reference."""

    def __init__(self, world, prepare=lambda model: None, averaging=None, **options):
        torch.manual_seed(0)
        self.world, self.model = world, Model().to(world.device, world.dtype)
        prepare(self.model)
        self.twin, self.start = copy.deepcopy(self.model), copy.deepcopy(self.model.state_dict())
        options |= {"backend": world.backend, "overrides": {"experts": "muon"}, "adamw_eps": 1e-4}
        if world.backend == "triton":  # few products keep the interpreter quick
            options["schedule"] = [(1.5, -0.5, 0.0)]
        self.optimizer = pm.Muon.for_model(
            self.model, 0.02, comm=world.comm, shard_state=True, **options
        )
        self.reference = pm.Muon.for_model(self.twin, 0.02, **options)
        self.averager = pm.GradientAverager(
            self.model, world.comm, bucket_mib=2**-9, optimizer=self.optimizer, **averaging or {}
        )

    def __exit__(self, *exception):
        self.averager.__exit__(*exception)

    def backward(self, step, layers=lambda rank: None):
        world = self.world
        self.model(world.tokens(world.rank, step), layers(world.rank)).backward()
        for rank in range(world.size):
            (self.twin(world.tokens(rank, step), layers(rank)) / world.size).backward()

    def step(self, set_to_none=True):
        for optimizer in self.optimizer, self.reference:
            optimizer.step()
            optimizer.zero_grad(set_to_none)

    def train(self, steps, **options):
        for step in steps:
            self.backward(step)
            self.averager.finish()
            self.step(**options)
        return self

    def check(self):
        ours = self.model.state_dict()
        for name, right in self.twin.state_dict().items():
            moved = (right - self.start.get(name, 0)).norm()
            assert (ours[name] - right).norm() <= self.world.tolerance * moved, name
        self.world.check_identical(self.model.parameters())
        assert self.optimizer.skipped_steps() == self.reference.skipped_steps()


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@case
def training_follows_one_process(world):
    for rule, set_to_none in ("muon", True), ("normuon", False), ("dion2", True):
        with Run(world, rule=rule) as run:
            run.train(range(4 if rule == "muon" else 2), set_to_none=set_to_none).check()
            assert run.averager.overlap
    plan = run.optimizer.plan()
    assert len(set(plan["experts"].owners)) > 1 < len(plan["embed.weight"].owners)


@case
def clipping_and_statistics_cover_all_owners(world):
    with Run(world, max_grad_norm=0.05, track_stats=True) as run:
        for step in range(2):
            run.train([step])
            expected, close = run.reference.grad_norm.item(), max(world.tolerance, 1e-5)
            assert expected > 0.05
            assert run.optimizer.grad_norm.item() == pytest.approx(expected, rel=close)
            for name, own in run.reference.stats().items():
                assert run.optimizer.stats()[name] == pytest.approx(own, rel=close), name
        run.check()


@case
def gradients_accumulate_under_no_sync_and_across_finish(world):
    with Run(world) as run:
        for step in range(0, 12, 4):
            with run.averager.no_sync():
                run.backward(step)
            run.backward(step + 1)
            run.averager.finish()
            run.backward(step + 2, lambda rank: [0] if rank else [1])
            run.averager.finish()
            run.averager.finish()
            run.step()
        run.check()
        assert run.averager.overlap


@case
def a_second_backward_pass_is_averaged_again(world):
    with Run(world) as run:
        run.backward(0)
        run.train([1]).check()
        assert not run.averager.overlap


@case
def parameters_unused_on_some_or_all_ranks(world):
    uses = [lambda rank: [0], lambda rank: [rank % 2], lambda rank: [2] * (rank == 0), lambda _: []]
    with Run(world) as run:
        for step, layers in enumerate(uses):
            run.backward(step, layers)
            run.averager.finish()
            for ours, theirs in zip(run.model.parameters(), run.twin.parameters(), strict=True):
                assert (ours.grad is None) == (theirs.grad is None)
            run.step()
        run.check()


@case
def layers_frozen_thawed_and_added(world):
    for overlap in False, True:
        frozen = lambda model: model.layers[0].requires_grad_(False)  # noqa: E731
        with Run(world, frozen, {"overlap_forward": overlap}) as run:
            sides = (run.model, run.optimizer), (run.twin, run.reference)
            for step in range(6):
                for model, optimizer in sides:
                    model.layers[0].requires_grad_(step >= 1)
                    model.layers[1].requires_grad_(step not in (2, 3))
                    if step == 2:
                        torch.manual_seed(1)
                        model.layers.append(nn.Linear(WIDTH, WIDTH).to(world.device, world.dtype))
                    if step == 4:  # until now it was averaged on every rank
                        optimizer.add_param_group({"params": list(model.layers[3].parameters())})
                run.train([step])
            run.check()
            run.backward(6)
            run.averager.finish()
            assert {type(p.grad).__name__ for p in run.model.layers.parameters()} == {
                "ShardedGradient"
            }


@case
def a_group_added_on_one_rank_is_the_same_error_on_all(world):
    with Run(world) as run:
        run.model.layers.append(nn.Linear(WIDTH, WIDTH).to(world.device, world.dtype))
        run.twin.layers.append(copy.deepcopy(run.model.layers[3]))
        run.train(range(3))
        before = copy.deepcopy(run.model.state_dict())
        if world.is_last:
            run.optimizer.add_param_group({"params": [run.model.layers[3].weight]})
        with pytest.raises(pm.CommunicationError, match="plans differ"):
            run.train([3, 4])
        torch.testing.assert_close(run.model.state_dict(), before, rtol=0, atol=0)


@case
def a_gradient_can_be_scaled_but_not_read(world):
    with Run(world) as run:
        run.backward(0)
        run.averager.finish()
        weight = run.model.layers[0].weight
        for reader in (
            lambda: nn.utils.clip_grad_norm_(run.model.parameters(), 1e-3),
            lambda: nn.utils.clip_grad_norm_(run.model.parameters(), 1e-3, foreach=False),
            lambda: weight.grad.data.norm(),
            lambda: weight.grad[0],
            weight.grad.clone,
            torch.optim.SGD([weight], lr=1.0).step,
            pm.Muon([weight]).step,
        ):
            with pytest.raises(pm.PolarmeshError, match="max_grad_norm"):
                reader()
        assert "(8, 8)" in repr(weight.grad)
        for model in run.model, run.twin:
            nn.utils.clip_grad_value_(model.parameters(), 0.01)
            model.layers[0].weight.grad.add_(model.layers[0].weight.detach(), alpha=0.01)
            model.embed.weight.grad.data.div_(50)
        run.step()
        run.check()


@case
def a_gradient_that_is_not_finite_on_one_rank_is_skipped_on_all(world):
    with Run(world, averaging={"overlap": False}) as run:
        run.train([0]).backward(1)
        for model in [run.twin, run.model][: 1 + world.is_last]:
            for gradient in model.embed.weight.grad, model.experts.grad, model.conv.weight.grad:
                gradient[0, 0] = math.nan
        run.averager.finish()
        run.step()
        run.train([2]).check()
        assert len(run.optimizer.skipped_steps()) == 3


@case
def an_overflow_that_one_rank_alone_sees_lowers_every_scale(world):
    for fused, unscales in (None, False), (None, True), (False, False):
        with Run(world, averaging={"overlap": False}, fused_unscale=fused) as run:
            scaler = torch.amp.GradScaler(world.device.type, init_scale=64.0)
            owner = run.optimizer.plan()["layers.0.weight"].owner
            for step in range(3):
                scaler.scale(run.model(world.tokens(world.rank, step))).backward()
                if step != 1:
                    for rank in range(world.size):
                        (run.twin(world.tokens(rank, step)) / world.size).backward()
                elif world.rank == owner:
                    run.model.layers[0].weight.grad[0, 0] = math.inf
                run.averager.finish()
                if unscales:
                    scaler.unscale_(run.optimizer)
                scaler.step(run.optimizer)
                scaler.update()
                run.reference.step()
                run.model.zero_grad(), run.twin.zero_grad()
            assert scaler.get_scale() == 32.0
            run.check()


@case
def gradients_in_16_bits_are_the_mean_on_their_owners(world):
    for dtype, value in (torch.float16, 20000.0), (torch.float16, 2.0**-24), (torch.bfloat16, 3.0):
        model = nn.ParameterList(torch.zeros(400, 4) for _ in range(2)).to(world.device, dtype)
        groups = [{"params": [model[0]]}, {"params": [model[1]], "use_muon": False}]
        optimizer = pm.Muon(groups, comm=world.comm, shard_state=True)
        with pm.GradientAverager(model, world.comm, optimizer=optimizer) as averager:
            for parameter in model:
                parameter.backward(torch.full_like(parameter, value))
            averager.finish()
        for parameter in model:
            assert ((parameter.grad.local_part() - value).abs() <= value / 128).all()
        optimizer.step()  # which needs no open averager
        assert all(parameter.isfinite().all() for parameter in model)
        world.check_identical(model)


@case
def a_checkpoint_resumes_with_the_same_bits_and_its_own_owners(world):
    def in_another_order(model):
        model.embed.requires_grad_(False)
        model.layers[0].requires_grad_(False)

    with Run(world, in_another_order, {"overlap_forward": True}) as first:
        first.model.requires_grad_(), first.twin.requires_grad_()
        first.train(range(2))
        weights = through_a_file(first.model.state_dict())
        own, whole = map(
            through_a_file, (first.optimizer.state_dict(), first.optimizer.full_state_dict())
        )
        first.train([2]).check()
    for state in own, whole:
        with Run(world, averaging={"overlap_forward": True}) as run:
            owners = [row.owners for row in run.train([7]).optimizer.plan()]
            run.model.load_state_dict(weights)  # while that step's weights are arriving
            run.optimizer.load_state_dict(state)
            assert (owners != [row.owners for row in run.optimizer.plan()]) == (state is own)
            ours, theirs = run.train([2]).model.state_dict(), first.model.state_dict()
            # Over more than two ranks, the order of a sum may depend on the buckets.
            exact = {"rtol": 0, "atol": 0 if world.size == 2 else 0.02 * world.tolerance}
            torch.testing.assert_close(ours, theirs, **exact)
    with Run(world) as run:
        run.backward(0)
        run.averager.finish()
        run.optimizer.load_state_dict(own)
        with pytest.raises(pm.PolarmeshError, match=r"before averager\.finish"):
            run.optimizer.step()


@contextlib.contextmanager
def late_weights():
    """Broadcasts move nothing until they are waited for, and each parameter has its own."""
    waiting, original = [], Operations.broadcasts

    def put_off(operations, tensors, roots):
        copies = [tensor.clone() for tensor in tensors]
        waiting.append(handle := original(operations, copies, roots))

        def wait():
            handle.wait()
            waiting.remove(handle)
            for tensor, arrived in zip(tensors, copies, strict=True):
                tensor.copy_(arrived)

        return mock.Mock(wait=wait)

    with (
        mock.patch.object(Operations, "broadcasts", put_off),
        mock.patch.multiple(broadcasts, _GROUPS=10**6, _LEAST_GROUP_BYTES=1, _ALONE_BYTES=256),
    ):
        yield waiting


@case
def the_forward_pass_starts_while_weights_are_arriving(world):
    with late_weights() as waiting, Run(world, averaging={"overlap_forward": True}) as run:
        for step in range(3):
            run.train([step])
            assert len(waiting) == len([*run.model.parameters()]) - 1
        run.check()
        assert not waiting
        assert {type(parameter) for parameter in run.model.parameters()} == {nn.Parameter}
        run.train([3])
    assert not waiting
    assert not run.model.embed._forward_pre_hooks

    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))).to(world.device)
    optimizer = pm.Muon(model.parameters(), comm=world.comm, shard_state=True)
    options, seen = {"optimizer": optimizer, "overlap_forward": True}, []
    with late_weights() as waiting, pm.GradientAverager(model, world.comm, **options) as averager:
        for layer in model:  # after the averager's hook, and before anything reads the weight
            layer.register_forward_pre_hook(lambda *_: seen.append(len(waiting)))
        for _ in range(2):
            model(torch.ones(WIDTH, device=world.device)).sum().backward()
            averager.finish()
            optimizer.step()
            optimizer.zero_grad()
    assert seen == [0, 0, 0, 2, 1, 0]


def scripted(weight: torch.Tensor):
    return weight.clone()


@case
def every_reader_gets_the_new_weights(world):
    def compiled(run):
        def backend(graph, _):
            def run_graph(*inputs):  # a real back end's kernels would not wait
                assert {type(each) for each in inputs} <= {torch.Tensor, nn.Parameter}
                return graph(*inputs)

            return run_graph

        return torch.compile(lambda model: model.layers[1].weight * 1, backend=backend)(run.model)

    readers = [
        lambda run: run.model.state_dict()["layers.1.weight"],
        lambda run: copy.deepcopy(run.model).layers[1].weight,
        lambda run: through_a_file(run.model.layers[1]).weight,
        lambda run: torch.cat([run.model.layers[1].weight]),
        lambda run: run.model.layers[1].weight.data,
        compiled,
        # These do not pass through __torch_function__.
        lambda run: torch.tensor(run.model.layers[1].weight),
        lambda run: torch.asarray(run.model.layers[1].weight, copy=True),
        lambda run: torch.vmap(torch.clone)(run.model.layers[1].weight),
        lambda run: torch.func.grad(lambda w: w.square().sum() / 2)(run.model.layers[1].weight),
        lambda run: torch.jit.script(scripted)(run.model.layers[1].weight),
        lambda run: torch.vmap(lambda one: one * run.model.layers[1].weight)(ones)[0],
        torch.inference_mode()(lambda run: torch.tensor(run.model.layers[1].weight)),
    ]
    ones = torch.ones(1, device=world.device, dtype=world.dtype)
    with late_weights() as waiting, Run(world, averaging={"overlap_forward": True}) as run:
        for step, reader in enumerate(readers):
            run.train([step])
            assert waiting
            found = reader(run)
            assert type(found) in (torch.Tensor, nn.Parameter)
            found = found.clone()
            run.optimizer.wait_for_weights()
            assert torch.equal(found, run.model.layers[1].weight), step
        run.check()


@case
def the_step_waits_for_weights_of_which_a_view_is_kept_until_the_forward_pass(world):
    takers = torch.detach, lambda weight: weight.data, lambda weight: weight[:], nn.Parameter
    with late_weights() as waiting, Run(world, averaging={"overlap_forward": True}) as run:
        weight = run.model.layers[1].weight
        for step, take in enumerate(takers):
            view = take(weight)
            run.train([step])
            assert waiting, "the later layers' weights should still be arriving"
            found = view.detach().clone()
            run.optimizer.wait_for_weights()
            assert torch.equal(found, weight), step
        del view
        run.train([4])
        assert type(weight) is not nn.Parameter
        run.check()


@case
def a_forward_pass_in_a_cuda_graph_or_on_another_stream_gets_the_new_weights(world):
    if world.device.type != "cuda":
        return
    x, stream = torch.ones(WIDTH, device=world.device), torch.cuda.Stream()
    with late_weights(), Run(world, averaging={"overlap_forward": True}) as run:
        layers = run.model.layers
        stream.wait_stream(torch.cuda.current_stream())
        with torch.no_grad(), torch.cuda.stream(stream):
            layers[0](x)
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.no_grad(), torch.cuda.graph(graph, capture_error_mode="thread_local"):
            result = layers[1](x)
        run.train(range(2))
        assert type(layers[0].weight) is nn.Parameter
        graph.replay()
        torch.testing.assert_close(result, layers[1](x))


@case
def a_gradient_flows_through_a_reader_that_had_to_wait_in_the_forward_pass(world):
    with late_weights(), Run(world, averaging={"overlap_forward": True}) as run:
        weight = run.train([0]).model.layers[1].weight
        torch.jit.script(scripted)(weight).square().sum().backward()
        assert torch.equal(weight.grad, 2 * weight)
        run.averager.finish()


@case
def a_reader_that_takes_the_address_of_arriving_weights_is_refused(world):
    if world.device.type != "cuda":
        return
    with late_weights(), Run(world, averaging={"overlap_forward": True}) as run:
        weight = run.train([0]).model.layers[1].weight
        with torch._C.DisableTorchFunctionSubclass(), pytest.raises(RuntimeError, match="arriving"):
            weight.data_ptr()  # as a compiled extension would
        run.check()


@case
def after_weights_were_lost_the_model_can_load_a_checkpoint(world):
    with Run(world, averaging={"overlap_forward": True}) as run:
        lost = mock.Mock(**{"wait.side_effect": pm.CommunicationError("a rank has died")})
        with mock.patch.object(Operations, "broadcasts", return_value=lost):
            run.train([0])
        with pytest.raises(pm.CommunicationError, match="Load a checkpoint"):
            run.model.state_dict()
        with pytest.warns(RuntimeWarning, match="cut short"):
            run.optimizer.state_dict()
        run.model.load_state_dict(run.twin.state_dict())
        run.check()


def bytes_written(world, iteration):
    """By all the ranks together, to their sockets."""
    for _ in range(3):
        iteration()
    world.comm.barrier()
    before = psutil.Process().io_counters().write_chars
    iteration()
    world.comm.barrier()
    written = psutil.Process().io_counters().write_chars - before
    return world.comm.all_reduce(torch.tensor(written)).item()


@case
def an_iteration_moves_no_more_bytes_than_ddp_with_adamw(world):
    """But for the ranks' check of one another, whose 16 KiB do not grow with the model."""
    torch.manual_seed(0)
    layers = nn.Embedding(8192, 64), *(nn.Linear(64, 64) for _ in range(12))
    model = nn.Sequential(*layers).to(world.device)
    twin, tokens = copy.deepcopy(model), world.tokens(world.rank, 0)
    weights, fixed = sum(parameter.nbytes for parameter in model.parameters()), 20 * 2**10
    optimizer = pm.Muon.for_model(model, comm=world.comm, shard_state=True)

    def iteration(model, finish, optimizer):
        model(tokens).square().mean().backward()
        finish()
        optimizer.step()
        optimizer.zero_grad()

    with pm.GradientAverager(model, world.comm, bucket_mib=0.1, optimizer=optimizer) as averager:
        iteration(model, averager.finish, optimizer)
        with traffic.recorded() as calls:

            def finish():
                assert calls, "nothing was sent during backward"
                averager.finish()

            iteration(model, finish, optimizer)
        # An all-reduce, which is all that DDP does, passes its bytes on twice; the others, once.
        moved = sum(call.nbytes * (1 + (call.name == "all_reduce")) for call in calls)
        assert 2 * weights <= moved <= 2 * (weights + fixed)
        if not (dist.is_initialized() and sys.platform == "linux"):
            return
        ours = bytes_written(world, lambda: iteration(model, averager.finish, optimizer))
    ddp, adamw = nn.parallel.DistributedDataParallel(twin), torch.optim.AdamW(twin.parameters())
    theirs = bytes_written(world, lambda: iteration(ddp, lambda: None, adamw))
    print(f"{ours} bytes on the sockets, and {theirs} under DDP")
    assert 2 * (world.size - 1) * weights <= theirs
    assert ours <= theirs + 2 * (world.size - 1) * 2 * fixed


@case
def a_steady_iteration_does_not_wait_for_the_gpu(world):
    if world.comm.backend != "nccl":
        return
    with Run(world, averaging={"overlap_forward": True}, max_grad_norm=1.0) as run:
        tokens = world.tokens(world.rank, 4)
        run.train(range(4))
        torch.cuda.synchronize()
        loss = run.model(tokens)
        loss.backward()
        torch.cuda._sleep(10**9)
        (queued := torch.cuda.Event()).record()
        run.averager.finish()
        run.optimizer.step()
        run.optimizer.zero_grad()
        run.model.state_dict()
        assert not queued.query()


@case
def ranks_that_average_differently_all_get_the_same_error(world):
    model = nn.Linear(4, 4).to(world.device)
    optimizer = pm.Muon(model.parameters(), comm=world.comm, shard_state=True)
    with pytest.raises(pm.CommunicationError, match=r"an optimizer, where rank \d has .*no optim"):
        pm.GradientAverager(model, world.comm, optimizer=None if world.is_last else optimizer)
    fewer = pm.Muon([model.weight], comm=world.comm, shard_state=True)
    with pytest.raises(pm.CommunicationError, match="'bias' with its state divided"):
        pm.GradientAverager(model, world.comm, optimizer=fewer if world.is_last else optimizer)


@case
def weights_that_one_rank_loads_after_the_averager_is_made_are_not_overwritten(world):
    with Run(world) as run:
        if world.rank == 0:
            run.model.load_state_dict({name: 2 * value for name, value in run.start.items()})
        before = copy.deepcopy(run.model.state_dict())
        with pytest.raises(pm.CommunicationError, match="different weights"):
            run.train([0])
        torch.testing.assert_close(run.model.state_dict(), before, rtol=0, atol=0)


@case
def a_parameter_that_nobody_averages_is_still_an_error(world):
    model = nn.Linear(4, 4).to(world.device)
    outside = nn.Parameter(torch.ones(4, 4, device=world.device))
    optimizer = pm.Muon([*model.parameters(), outside], comm=world.comm, shard_state=True)
    with pm.GradientAverager(model, world.comm, optimizer=optimizer) as averager:
        (model(outside).sum() * (1 + world.rank)).backward()
        averager.finish()
        with pytest.raises(pm.CommunicationError, match="param2 have different gradients"):
            optimizer.step()


def main():
    device, manner, backend = sys.argv[1], sys.argv[2], "auto"
    if manner != "own":  # what NCCL gets, so that its logic is tested without a GPU too
        schedule.reading_is_free = lambda comm: False
        owner_bucket.is_worth_exchanging = lambda comm, sizes: False
        consistency.defers = lambda layout: True
    if manner == "interpreter":
        interpreter.start()
        backend = "triton"
    torch.backends.cudnn.allow_tf32 = False
    with contextlib.ExitStack() as stack:
        name = multirank.backend()
        if (name, manner, device) == ("gloo", "own", "cpu"):
            dist.init_process_group("gloo")
            stack.callback(dist.destroy_process_group)
        comm = stack.enter_context(pm.init(name, timeout=60.0, check=name == "mpi", device=device))
        if name == "nccl":
            stack.callback(pm.Communicator.close, share_one_split(comm))
        rank_cases.run_all(CASES, World(comm, backend), comm.barrier)


if __name__ == "__main__":
    main()
