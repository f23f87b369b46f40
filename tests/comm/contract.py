"""The contract that every back end meets. Runs on each rank of a job: see test_contract.py.

A case notes what is wrong and carries on, so that the ranks stay in step and one fault does not
hide the next. Each rank writes its findings to a file as it goes.
"""

import copy
import faulthandler
import gc
import json
import sys
import time
import traceback
import weakref
from pathlib import Path
from unittest import mock

import multirank
import torch

import polarmesh as pm
from polarmesh.comm.grouped import start_broadcasts

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, torch.uint32]
OTHERS = [torch.bool, torch.complex64, torch.complex128, torch.float8_e5m2, torch.uint64]
REFERENCE = {
    "sum": lambda stack: stack.sum(0),
    "avg": lambda stack: stack.mean(0),
    "prod": lambda stack: stack.prod(0),
    "min": lambda stack: stack.amin(0),
    "max": lambda stack: stack.amax(0),
}
CASES = {}


def case(when=lambda ranks: True):
    def register(function):
        CASES[function.__name__] = (function, when)
        return function

    return register


def several(ranks):
    return ranks.size > 1


def checked(ranks):
    return ranks.size > 1 and ranks.comm.check


def unchecked(ranks):
    """For the long sweeps, whose outcome the checks do not touch."""
    return not ranks.comm.check


class Ranks:
    """A communicator, with what the cases need to make inputs and judge results."""

    def __init__(self, comm, device, borrowed):
        self.borrowed = borrowed
        self.comm, self.rank, self.size, self.device = comm, comm.rank, comm.size, device
        self.last = comm.size - 1
        self.problems = []

    def of(self, rank, *shape, dtype=torch.float32):
        """Rank `rank`'s input: small whole numbers, exact in every dtype and after any op."""
        generator = torch.Generator().manual_seed(rank)
        values = torch.randint(0 if dtype == torch.bool else 1, 3, shape, generator=generator)
        return values.to(dtype)

    def ramp(self, rank, *shape):
        """An input in which no two elements of the job are equal."""
        count = torch.Size(shape).numel()
        return torch.arange(rank * count, (rank + 1) * count, dtype=torch.float32).view(shape)

    def mine(self, *shape):
        return self.ramp(self.rank, *shape).to(self.device)

    def everyone(self, *shape):
        return torch.stack([self.ramp(rank, *shape) for rank in range(self.size)])

    def expect(self, condition, what):
        if not condition:
            self.problems.append(what)

    def same(self, actual, expected, what):
        self.expect(actual.device == self.device, f"{what}: on {actual.device}")
        actual, expected = actual.detach().cpu(), expected.detach().cpu()
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            self.problems.append(f"{what}: {actual.dtype} {actual.shape}, not {expected.shape}")
        elif not torch.equal(actual.to(torch.complex128), expected.to(torch.complex128)):
            self.problems.append(f"{what}: {actual} instead of {expected}")

    def raises(self, kind, words, function, *args, **options):
        """Return the message, which must hold each of `words`."""
        try:
            function(*args, **options)
        except kind as error:
            missing = [word for word in words if word not in str(error)]
            self.expect(not missing, f"{error!r} lacks {missing}")
            return str(error)
        self.problems.append(f"no {kind.__name__} with {words}")
        return ""

    def disagree(self, words, function, *args, **options):
        """Every rank must get the same error, and the communicator must still work."""
        message = self.raises(pm.CommunicationError, words, function, *args, **options)
        note = torch.tensor([list(message.encode().ljust(600))], device=self.device)
        self.same(self.comm.all_gather(note), note.expand(self.size, -1), "the ranks' messages")

    def pass_on(self, outgoing, incoming):
        """Rank 0 sends to the last rank. True on the rank that received."""
        if self.size > 1 and self.rank == 0:
            self.comm.send(outgoing, self.last)
        elif self.size > 1 and self.rank == self.last:
            self.expect(self.comm.recv(incoming, 0) is incoming, "recv returns its tensor")
            return True
        return False


def exercise(r, make, label, async_op=False):
    """Run every collective on `make(values)`, a tensor that holds `values` in some odd way."""
    comm, shape, options = r.comm, (2 * r.size, 3), {"async_op": async_op}
    stack, mine = r.everyone(*shape), r.ramp(r.rank, *shape)
    rows = slice(2 * r.rank, 2 * r.rank + 2)
    inputs = [make(mine.clone().to(r.device)) for _ in range(8)]
    results = [
        comm.all_reduce(inputs[0], **options),
        comm.reduce(inputs[1], root=r.last, op="max", **options),
        comm.broadcast(inputs[2], root=r.last, **options),
        comm.all_reduce(inputs[3], op="avg", **options),
        comm.all_gather(inputs[4], **options),
        comm.reduce_scatter(inputs[5], **options),
        comm.all_to_all(inputs[6], **options),
    ]
    if async_op:
        results = [handle.wait() for handle in reversed(results)][::-1]
    r.expect(all(results[i] is inputs[i] for i in range(4)), f"{label}: in place")
    r.same(results[0], stack.sum(0), f"{label} all_reduce")
    r.same(results[1], stack[-1] if r.rank == r.last else mine, f"{label} reduce")
    r.same(results[2], stack[-1], f"{label} broadcast")
    r.same(results[3], stack.mean(0), f"{label} avg")
    r.same(results[4], stack.flatten(0, 1), f"{label} all_gather")
    r.same(results[5], stack.sum(0)[rows], f"{label} reduce_scatter")
    r.same(results[6], stack[:, rows].flatten(0, 1), f"{label} all_to_all")
    for untouched in inputs[4:7]:
        r.same(untouched, mine, f"{label} input")
    if r.pass_on(inputs[7], inputs[7]):
        r.same(inputs[7], stack[0], f"{label} recv")


@case()
def plain_tensors(r):
    exercise(r, lambda values: values, "plain")
    r.expect(r.comm.barrier() is None, "barrier returns nothing")


@case()
def handles_waited_out_of_order(r):
    exercise(r, lambda values: values, "async", async_op=True)
    handle = r.comm.all_reduce(r.mine(5), op="avg", async_op=True)
    r.same(r.comm.all_reduce(r.mine(3)), r.everyone(3).sum(0), "blocking behind async")
    r.expect(handle.wait() is handle.wait(), "a second wait")
    r.same(handle.wait(), r.everyone(5).mean(0), "averaged once")
    r.expect(handle.done() and r.comm.barrier(async_op=True).wait() is None, "done, barrier")


@case()
def every_other_element(r):
    def spread(values):
        wide = values.new_full((2 * len(values), 3), -7.0)
        wide[::2] = values
        bases.append(wide)
        return wide[::2]

    bases = []
    exercise(r, spread, "x[::2]")
    r.expect(all(bool((base[1::2] == -7).all()) for base in bases), "the rows between changed")


@case()
def transposed_on_one_rank(r):
    def make(values):
        return values.t().contiguous().t() if r.rank == r.last else values

    exercise(r, make, "transposed", async_op=True)


@case(unchecked)
def tensors_known_to_autograd(r):
    exercise(r, torch.nn.Parameter, "parameter")
    exercise(r, lambda values: values.t().contiguous().t().requires_grad_(), "strided leaf")
    with torch.inference_mode():
        frozen = [r.mine(4), r.mine(4, 2)[:, 0]]
    r.same(r.comm.all_reduce(frozen[0], "avg"), r.everyone(4).mean(0), "inference tensor")
    r.same(r.comm.all_reduce(frozen[1]), r.everyone(4, 2).sum(0)[:, 0], "strided inference")
    r.expect(not r.comm.all_gather(r.mine(2).requires_grad_()).requires_grad, "no graph")


@case(unchecked)
def lazy_conjugates_and_negations(r):
    values = torch.complex(r.everyone(3), r.everyone(3) + 1)
    mine = values[r.rank].to(r.device)
    r.same(r.comm.all_gather(mine.conj()), values.conj().flatten(), "conj gathered")
    r.same(r.comm.all_gather(mine[:1].conj().imag), -values.imag[:, 0], "neg gathered")
    on_one = mine.conj().resolve_conj().conj() if r.rank == 0 else mine.clone()
    r.same(r.comm.all_reduce(on_one), values.sum(0), "conj on one rank")


@case(unchecked)
def every_dtype_is_moved(r):
    for dtype in FLOATS + INTEGERS + OTHERS:
        stack = torch.stack([r.of(rank, r.size, 3, dtype=dtype) for rank in range(r.size)])
        mine = stack[r.rank].to(r.device)
        r.same(r.comm.all_gather(mine), stack.flatten(0, 1), f"all_gather {dtype}")
        r.same(r.comm.all_to_all(mine), stack[:, r.rank], f"all_to_all {dtype}")
        r.same(r.comm.broadcast(mine.clone()), stack[0], f"broadcast {dtype}")


@case(unchecked)
def every_dtype_is_reduced(r):
    for dtype in FLOATS + INTEGERS:
        stack = torch.stack([r.of(rank, r.size, 5) for rank in range(r.size)])
        for op, reference in REFERENCE.items():
            if op == "avg" and not dtype.is_floating_point:
                continue
            # Multiples of the size, so that the mean is exact too.
            values = stack * r.size if op == "avg" else stack
            expected = reference(values).to(dtype)
            mine = values[r.rank].to(dtype).to(r.device)
            if op in ("avg", "min"):
                chunk = r.comm.reduce_scatter(mine, op)
                r.same(chunk, expected[r.rank : r.rank + 1], f"reduce_scatter {op} {dtype}")
            r.same(r.comm.all_reduce(mine.clone(), op), expected, f"all_reduce {op} {dtype}")


@case()
def min_and_max_keep_any_ranks_nan(r):
    def of(rank):
        with_nans = [torch.nan if rank == holder else 1.0 for holder in (0, r.last)]
        return torch.tensor([*with_nans, -torch.inf, torch.inf, rank - 1.5, -rank] * r.size)

    stack = torch.stack([of(rank) for rank in range(r.size)])
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        mine = stack[r.rank].to(r.device, dtype)
        for op, expected in ("min", stack.amin(0)), ("max", stack.amax(0)):
            expected = expected.to(dtype).nan_to_num(7)
            r.same(r.comm.reduce_scatter(mine, op).nan_to_num(7), expected[:6], f"{op} {dtype}")
            r.same(r.comm.all_reduce(mine.clone(), op).nan_to_num(7), expected, f"{op} {dtype}")


@case()
def sums_and_means_of_narrow_types(r):
    def reduced(value, dtype, op, count=70):
        return r.comm.all_reduce(torch.full((count,), value, dtype=dtype, device=r.device), op)

    def full(value, dtype):
        return torch.full((70,), value).to(dtype)

    r.same(reduced(1, torch.bfloat16, "sum"), full(r.size, torch.bfloat16), "bf16 sum")
    r.same(reduced(2**-24, torch.float16, "avg"), full(2**-24, torch.float16), "tiny fp16 avg")
    r.same(reduced(40000, torch.float16, "avg"), full(40000, torch.float16), "fp16 avg")
    r.same(reduced(100, torch.int8, "sum"), full(100 * r.size, torch.int8), "int8 wraps")
    big = torch.full((r.size,), 40000, dtype=torch.float16, device=r.device)
    r.same(r.comm.reduce_scatter(big, "avg"), big[:1], "fp16 reduce_scatter avg")
    r.same(r.comm.reduce(big.clone(), 0, "avg"), big, "fp16 reduce avg")


@case()
def means_at_the_top_of_the_range(r):
    for dtype in (torch.bfloat16, torch.float32, torch.float64, torch.complex64):
        top = 2.0 ** (1023 if dtype == torch.float64 else 127)
        big = torch.full((r.size,), top, dtype=dtype, device=r.device)
        mine = big.clone()
        r.same(r.comm.reduce_scatter(mine, "avg"), big[:1], f"reduce_scatter {dtype}")
        r.same(r.comm.reduce(mine, 0, "avg"), big, f"reduce {dtype}")
        r.same(r.comm.all_reduce(mine, "avg"), big, f"all_reduce {dtype}")


@case(unchecked)
def booleans_complex_and_unsigned(r):
    flags = torch.tensor([True, False, r.rank == r.last], device=r.device)
    either, both = torch.tensor([True, False, True]), torch.tensor([True, False, r.size == 1])
    for op, expected in {"sum": either, "max": either, "prod": both, "min": both}.items():
        result = r.comm.all_reduce(flags.clone(), op)
        r.same(result.view(torch.uint8), expected.to(torch.uint8), f"bool {op}")
    r.same(r.comm.reduce_scatter(flags.repeat(r.size)), either, "bool reduce_scatter")
    values = torch.complex(r.everyone(r.size, 2), -r.everyone(r.size, 2))
    mine = values[r.rank].to(r.device)
    r.same(r.comm.reduce_scatter(mine), values.sum(0)[r.rank : r.rank + 1], "complex scatter")
    r.same(r.comm.all_reduce(mine.clone(), "avg"), values.mean(0), "complex avg")
    huge = torch.tensor([2**63 + 5 if r.rank == 0 else 7], dtype=torch.uint64).to(r.device)
    r.expect(r.comm.all_reduce(huge, "max").tolist() == [2**63 + 5], "uint64 max")


@case()
def scalars_and_empty_tensors(r):
    scalar = torch.tensor(float(r.rank), device=r.device)
    ranks = torch.arange(r.size, dtype=torch.float32)
    r.same(r.comm.all_gather(scalar), ranks, "scalars gathered")
    r.same(r.comm.all_reduce(scalar.clone()), ranks.sum(), "scalar sum")
    r.same(r.comm.broadcast(scalar, r.last), ranks[-1], "scalar broadcast")
    for name in ("all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all"):
        empty = torch.empty(0, 3, device=r.device)
        r.same(getattr(r.comm, name)(empty), empty, f"empty {name}")
        r.same(getattr(r.comm, name)(empty, async_op=True).wait(), empty, f"empty async {name}")
    r.pass_on(empty, empty)
    column = r.mine(1, 4)[:, 2]  # contiguous, with a stride of 4
    r.same(r.comm.all_gather(column), r.everyone(4)[:, 2], "one strided element")


@case(unchecked)
def large_tensors(r):
    count = 300_007 * r.size
    stack = torch.stack([r.of(rank, count) for rank in range(r.size)])
    mine, chunks = stack[r.rank].to(r.device), stack.view(r.size, r.size, -1)[:, r.rank]
    r.same(r.comm.all_gather(mine), stack.flatten(), "all_gather")
    for op in ("sum", "min", "max"):
        r.same(r.comm.reduce_scatter(mine, op), REFERENCE[op](chunks), f"reduce_scatter {op}")
    r.same(r.comm.reduce_scatter(mine.long()), chunks.long().sum(0), "reduce_scatter int64")
    r.same(r.comm.all_to_all(mine), chunks.flatten(), "all_to_all")
    r.same(r.comm.reduce(mine.clone()), stack.sum(0) if r.rank == 0 else mine, "reduce")
    r.same(r.comm.broadcast(mine.clone()), stack[0], "broadcast")
    noise = torch.randn(count, generator=torch.Generator().manual_seed(r.rank)).to(r.device)
    results = r.comm.all_gather(r.comm.all_reduce(noise, "avg")[None])
    r.same(results, noise.expand(r.size, -1), "the ranks' means, bit for bit")


@case()
def uneven_all_to_all(r):
    def piece(sender, receiver):
        return r.ramp(10 * sender + receiver, (sender + 2 * receiver) % 3, 2)

    sent = [piece(r.rank, peer) for peer in range(r.size)]
    received = [piece(peer, r.rank) for peer in range(r.size)]
    mine, expected = torch.cat(sent).to(r.device), torch.cat(received)
    sizes = [len(part) for part in sent], [len(part) for part in received]
    r.same(r.comm.all_to_all(mine, *sizes), expected, "both sizes")
    r.same(r.comm.all_to_all(mine, sizes[0]), expected, "send_sizes alone")
    r.same(r.comm.all_to_all(mine, *sizes, async_op=True).wait(), expected, "async")
    # Only rank 0 has anything to send, and only the last rank receives.
    to_last = [0] * r.last + [4 * (r.rank == 0)]
    arrived = r.comm.all_to_all(r.mine(sum(to_last)), torch.tensor(to_last))
    r.same(arrived, r.ramp(0, 4 * (r.rank == r.last)), "one pair")


@case()
def results_written_to_out(r):
    stack = r.everyone(2)
    out = torch.zeros(2 * r.size, device=r.device)
    r.expect(r.comm.all_gather(r.mine(2), out=out) is out, "returns out")
    r.same(out, stack.flatten(), "out")
    strided = torch.zeros(2 * r.size, 2, device=r.device)[:, 1]
    r.same(r.comm.all_gather(r.mine(2), out=strided), stack.flatten(), "strided out")
    mine = r.mine(r.size)
    r.same(r.comm.all_to_all(mine, out=mine), r.everyone(r.size)[:, r.rank], "out is the input")
    mine = r.mine(2 * r.size).half()
    expected = r.everyone(r.size, 2).mean(0)[r.rank].half()
    r.same(r.comm.reduce_scatter(mine, "avg", out=mine[:2]), expected, "out overlaps the input")
    r.raises(ValueError, ["out must be"], r.comm.all_gather, r.mine(3), out=out)


@case(lambda r: several(r) and not (r.borrowed and r.comm.backend == "nccl"))
def messages_round_a_ring(r):
    right, left = (r.rank + 1) % r.size, (r.rank - 1) % r.size
    inboxes = [torch.zeros(count, device=r.device) for count in (200_000, 3)]
    handles = [r.comm.send(r.mine(len(inbox)), right, async_op=True) for inbox in inboxes]
    handles += [r.comm.recv(inbox, left, async_op=True) for inbox in inboxes]
    results = [handle.wait() for handle in handles]
    r.expect(results[0] is None and results[2] is inboxes[0], "what the handles return")
    for inbox in inboxes:
        r.same(inbox, r.ramp(left, len(inbox)), "in order")
    sending = r.comm.send(r.mine(4), left, async_op=True)
    r.same(r.comm.recv(torch.zeros(4, device=r.device), right), r.ramp(right, 4), "blocking recv")
    sending.wait()


@case(several)
def barrier_holds_the_early_ranks(r):
    if r.rank == r.last:
        time.sleep(0.3)
    arrived = time.time()
    r.comm.barrier()
    times = torch.tensor([[arrived, time.time()]], dtype=torch.float64, device=r.device)
    arrivals, departures = r.comm.all_gather(times).unbind(1)
    r.expect(bool(departures.min() >= arrivals.max()), "a rank left before all had arrived")


@case(lambda r: several(r) and r.comm.backend != "nccl" and not r.borrowed)
def async_calls_do_not_wait_for_the_others(r):
    token = torch.zeros(1, device=r.device)
    if r.rank == r.last:
        r.comm.recv(token, 0)
    handle = r.comm.all_reduce(r.mine(3), async_op=True)
    if r.rank == 0:
        r.expect(not handle.done(), "done before the last rank began")
        r.comm.send(token, r.last)
    r.same(handle.wait(), r.everyone(3).sum(0), "result")


@case()
def inputs_may_be_dropped_before_the_wait(r):
    handle = r.comm.all_gather(r.mine(50_000), async_op=True)
    gc.collect()
    litter = [torch.full((50_000,), -1.0, device=r.device) for _ in range(4)]
    r.same(handle.wait(), r.everyone(50_000).flatten(), f"beside {len(litter)} new tensors")


@case(lambda r: not r.borrowed)
def a_finished_call_keeps_no_tensor_alive(r):
    result = weakref.ref(r.comm.all_gather(r.mine(3), async_op=True).wait())
    for _ in range(1000):  # a background thread may still be letting go
        if result() is None:
            return
        time.sleep(0.005)
    r.expect(False, "the result is still alive")


@case(lambda r: r.device.type == "cuda")
def calls_follow_the_current_stream(r):
    with torch.cuda.stream(torch.cuda.Stream()):
        for async_op in (False, True):
            tensor, values = torch.zeros(1000, device=r.device), r.mine(1000)
            torch.cuda._sleep(20_000_000)  # so that a call on any other stream would see zeros
            tensor.copy_(values)
            result = r.comm.all_gather(tensor, async_op=async_op)
            doubled = 2 * (result.wait() if async_op else result)
            r.same(doubled, 2 * r.everyone(1000).flatten(), f"async_op={async_op}")


@case()
def split_by_color_and_key(r):
    members = [rank for rank in reversed(range(r.size)) if rank % 2 == r.rank % 2]
    with r.comm.split(-(r.rank % 2), key=-r.rank) as part:
        r.expect((part.rank, part.size) == (members.index(r.rank), len(members)), repr(part))
        r.expect((part.backend, part.check) == (r.comm.backend, r.comm.check), "inherited")
        r.same(part.all_gather(r.mine(1)), torch.tensor(members).float(), "its members")
        r.same(r.comm.all_reduce(r.mine(2)), r.everyone(2).sum(0), "the parent still works")
    r.expect(part.closed and not r.comm.closed, "only the part is closed")
    for name in ("all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all"):
        r.raises(pm.CommunicationError, [name, "closed"], getattr(part, name), r.mine(6))
    r.raises(pm.CommunicationError, ["closed"], part.barrier)
    r.raises(pm.CommunicationError, ["closed"], part.split, 0)
    r.raises(pm.CommunicationError, ["closed"], part.recv, r.mine(1), 0)
    part.close()


@case(lambda r: several(r) and unchecked(r))
def split_without_one_rank_and_close_with_work_left(r):
    part = r.comm.split(None if r.rank == 0 else 5)
    r.expect((part is None) == (r.rank == 0), "None for no color")
    if part is not None:
        handle = part.all_reduce(r.mine(100_000), async_op=True)
        rooted = part.reduce(r.mine(3), async_op=True)
        part.close()
        expected = r.everyone(3)[1:].sum(0) if part.rank == 0 else r.ramp(r.rank, 3)
        r.same(rooted.wait(), expected, "reduced once")
        r.same(handle.wait(), r.everyone(100_000)[1:].sum(0), "finished by close")


@case()
def bad_arguments(r):
    comm, tensor = r.comm, r.mine(2 * r.size)
    r.raises(ValueError, ["root", f"not {r.size}"], comm.broadcast, tensor, root=r.size)
    r.raises(ValueError, ["root", "not -1"], comm.reduce, tensor, root=-1)
    r.raises(TypeError, ["root"], comm.reduce, tensor, root=None)
    r.raises(TypeError, ["root"], comm.broadcast, tensor, root=0.0)
    r.raises(ValueError, ["'mean'", "'avg'"], comm.all_reduce, tensor, op="mean")
    r.raises(ValueError, ["peer"], comm.send, tensor, r.size)
    r.raises(ValueError, ["another rank"], comm.recv, tensor, r.rank)
    r.raises(TypeError, ["Tensor", "list"], comm.all_reduce, [1.0])
    r.raises(TypeError, ["dense"], comm.all_gather, tensor.cpu().to_sparse())
    r.raises(TypeError, ["avg", "int64"], comm.all_reduce, tensor.long(), "avg")
    r.raises(TypeError, ["max", "complex"], comm.all_reduce, tensor.cfloat(), "max")
    r.raises(TypeError, ["color"], comm.split, "red")
    r.raises(ValueError, ["meta"], comm.all_reduce, tensor.to("meta"))
    r.raises(ValueError, ["expanded"], comm.all_reduce, tensor[:1].expand(3))
    r.raises(ValueError, ["dimension"], comm.reduce_scatter, tensor[0])
    r.raises(ValueError, ["add up"], comm.all_to_all, tensor, [3] * r.size)
    r.raises(ValueError, ["one a rank"], comm.all_to_all, tensor, [2] * (r.size + 1))
    kind, word = (pm.CommunicationError, "expects") if checked(r) else (ValueError, "itself")
    r.raises(kind, [word], comm.all_to_all, tensor, [2] * r.size, [1] * r.size)
    if r.size > 1:
        r.raises(ValueError, ["evenly"], comm.reduce_scatter, tensor[1:])
        r.raises(ValueError, ["send_sizes"], comm.all_to_all, tensor[1:])
    if comm.backend == "nccl" and r.device.type == "cuda":
        r.raises(ValueError, ["cpu", str(comm.device)], comm.all_reduce, tensor.cpu())
    r.expect(copy.deepcopy(comm) is comm, "a deep copy is the same communicator")
    r.same(comm.all_reduce(tensor), r.everyone(2 * r.size).sum(0), "still works")


@case(checked)
def ranks_that_disagree(r):
    comm, odd, last = r.comm, r.rank == r.last, f"rank {r.last}"
    r.disagree(["all_reduce", "(4,)", "(5,)", last], comm.all_reduce, r.mine(4 + odd))
    r.disagree(["(2, 3)", "(3, 2)"], comm.all_gather, r.mine(2 + odd, 3 - odd))
    r.disagree(["(0,)", "(1,)"], comm.broadcast, r.mine(int(odd)))
    r.disagree(["float32", "int32"], comm.all_reduce, r.mine(4).int() if odd else r.mine(4), "avg")
    kept = r.mine(4 + odd)
    r.disagree(["(4,)", "(5,)"], comm.all_reduce, kept, "avg")
    r.same(kept, r.ramp(r.rank, 4 + odd), "a tensor whose mean was refused")
    r.disagree(["'max'", "'sum'"], comm.all_reduce, r.mine(4), "max" if odd else "sum")
    r.disagree(["root=0", "root=1"], comm.broadcast, r.mine(4), int(odd))
    r.disagree(["reduce_scatter", last], comm.reduce_scatter, r.mine(r.size + odd))
    r.disagree(
        ["barrier()", "all_gather"], comm.barrier if odd else lambda: comm.all_gather(r.mine(1))
    )
    r.disagree(["split()", "barrier()"], comm.barrier if odd else lambda: comm.split(0))
    r.disagree(["(5,)"], lambda: comm.all_reduce(r.mine(4 + odd), async_op=True).wait())
    expected = [1 + odd] + [1] * r.last
    words = [f"rank 0 sends 1 rows to {last}, which expects 2"]
    r.disagree(words, comm.all_to_all, r.mine(r.size), [1] * r.size, expected)


@case(checked)
def close_raises_the_disagreement_that_nobody_waited_for(r):
    part, odd = r.comm.split(0), r.rank == r.last
    claimed = part.all_reduce(r.mine(2 + odd), async_op=True)
    part.all_reduce(r.mine(4 + odd), async_op=True)
    part.barrier()
    later = part.all_reduce(r.mine(3), async_op=True)
    r.raises(pm.CommunicationError, ["(2,)", "(3,)"], claimed.wait)
    r.raises(pm.CommunicationError, ["(4,)", "(5,)"], part.close)
    r.same(later.wait(), r.everyone(3).sum(0), "the call after them")


@case(checked)
def a_send_and_recv_that_disagree(r):
    words = ["rank 0 sends", "(4,)", f"rank {r.last} expects", "(5,)"]
    if r.rank in (0, r.last):
        r.raises(pm.CommunicationError, words, r.pass_on, r.mine(4), r.mine(5))
    if r.pass_on(r.mine(2), inbox := r.mine(2)):
        r.same(inbox, r.ramp(0, 2), "the next message")


@case()
def broadcasts_from_several_roots_start_as_one(r):
    tensors = [r.mine(3), r.mine(4, 5).T, r.mine(2**18), r.mine(7).bfloat16()]
    roots = [r.last, 0, r.last // 2, r.last]
    start_broadcasts(r.comm, tensors, roots).wait()
    expected = [r.ramp(r.last, 3), r.ramp(0, 4, 5).T, r.ramp(roots[2], 2**18)]
    for tensor, right in zip(tensors, [*expected, r.ramp(r.last, 7).bfloat16()], strict=True):
        r.same(tensor, right, f"shape {tuple(right.shape)}")


def open_communicator(source, check, device):
    backend, timeout = multirank.backend(), 40
    if source == "rccl":  # the path that ROCm takes, on whatever torch calls NCCL here
        if torch.cuda.is_available():  # or torch would ask AMD's library how many GPUs there are
            torch.cuda.init()
            torch.cuda.device_count()
        with mock.patch.object(torch.version, "hip", "stand-in"):
            return pm.init(backend, timeout, check=check, device=device)
    if source == "init":
        return pm.init(backend, timeout, check=check, device=device)
    if backend == "mpi":
        from mpi4py import MPI

        return pm.Communicator.from_mpi(MPI.COMM_WORLD, timeout=timeout, check=check)
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group(backend)
    return pm.Communicator.from_process_group(timeout=timeout, check=check)


def main(folder, device_type, *sources):
    faulthandler.dump_traceback_later(100)
    if "stand-in" in sources:
        from comm import nccl_stand_in

        nccl_stand_in.install()
        torch.distributed.ProcessGroupNCCL = nccl_stand_in.TorchGroup
    device = torch.device("cuda", 0) if device_type == "cuda" else torch.device("cpu")
    wanted = None if "stand-in" in sources else device
    for source in (source for source in sources if source != "stand-in"):
        for check in (False, True):
            comm = open_communicator(source, check, wanted)
            for name, (function, when) in CASES.items():
                ranks = Ranks(comm, device, source != "init" and comm.backend != "mpi")
                if not when(ranks):
                    continue
                label = f"{name} [{source}, check={check}]"
                print(f"rank {comm.rank}: {label}", file=sys.stderr)
                in_step = False
                try:
                    function(ranks)
                    comm.barrier()
                    in_step = True
                except Exception:
                    ranks.problems.append(traceback.format_exc())
                with Path(folder, f"{comm.rank}.jsonl").open("a") as log:
                    print(json.dumps([label, comm.backend, ranks.problems]), file=log)
                if not in_step:
                    comm.__exit__(Exception, Exception(), None)
                    comm = open_communicator(source, check, wanted)
            comm.close()
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
