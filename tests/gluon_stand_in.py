"""Runs a Gluon kernel's own source on the CPU, since Gluon has no interpreter.

Warps are threads that take turns in a seeded random order. Copies and products finish late, so a
slot that is reused too soon gives a wrong result, and a deadlock is an error. It checks the
kernel's logic; it knows nothing of layouts, fences or speed.
"""

import ctypes
import operator
import random
import threading
import types

import torch
import triton.language as tl

from polarmesh.kernels.runtime.table import DTYPES as TRITON_DTYPES

DTYPES = {
    tl.int32: torch.int32,
    tl.uint32: torch.int64,
    tl.int64: torch.int64,
    tl.float64: torch.float64,
}
DTYPES |= {theirs: ours for ours, theirs in TRITON_DTYPES.items()}


def raw(value):
    return value.data if isinstance(value, Value) else value


class Value:
    """A number or a tensor. Unlike torch's, its `+=` makes a new one."""

    def __init__(self, data):
        self.data = data.item() if isinstance(data, torch.Tensor) and not data.ndim else data

    def __index__(self):
        return int(self.data)

    def __bool__(self):
        return bool(self.data)

    def __getitem__(self, index):
        return Value(self.data[index])

    @property
    def shape(self):
        return self.data.shape

    def item(self):
        return Value(self.data.item())

    def reshape(self, *shape):
        return Value(self.data.reshape(shape))

    def permute(self, *order):
        return Value(self.data.permute(order))

    def to(self, dtype, bitcast=False):
        if isinstance(dtype, tl.pointer_type):
            return Pointer(self.data, DTYPES[dtype.element_ty])
        if bitcast:
            source = torch.int32 if dtype == tl.float32 else torch.float32
            return Value(torch.tensor(self.data, dtype=source).view(DTYPES[dtype]))
        return Value(torch.as_tensor(self.data).to(DTYPES[dtype]))


for name in [
    "add",
    "sub",
    "mul",
    "floordiv",
    "mod",
    "and_",
    "or_",
    "rshift",
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
]:
    op, name = getattr(operator, name), name.rstrip("_")
    setattr(Value, f"__{name}__", lambda a, b, op=op: Value(op(a.data, raw(b))))
    setattr(Value, f"__r{name}__", lambda a, b, op=op: Value(op(raw(b), a.data)))


class Pointer:
    def __init__(self, address, dtype):
        self.address, self.dtype = address, dtype

    def __add__(self, offset):
        offset = raw(offset).long() if isinstance(raw(offset), torch.Tensor) else raw(offset)
        return Pointer(self.address + offset * self.dtype.itemsize, self.dtype)

    def reach(self, mask):
        """The memory that the unmasked addresses span, their places in it, and the mask."""
        addresses, mask = torch.broadcast_tensors(*map(torch.as_tensor, (self.address, raw(mask))))
        if not mask.any():
            return torch.zeros(1, dtype=self.dtype), addresses[mask], mask
        first, last = (int(end) for end in addresses[mask].aminmax())
        span = (ctypes.c_char * (last - first + self.dtype.itemsize)).from_address(first)
        places = (addresses[mask] - first) // self.dtype.itemsize
        return torch.frombuffer(span, dtype=self.dtype), places, mask

    def load(self, mask=True, other=0):
        memory, places, mask = self.reach(mask)
        return Value(
            torch.full_like(mask, other, dtype=self.dtype).masked_scatter(mask, memory[places])
        )

    def store(self, value, mask=True):
        memory, places, mask = self.reach(mask)
        memory[places] = torch.as_tensor(raw(value)).to(self.dtype).expand(mask.shape)[mask]


class Shared:
    """Shared memory, in which an fp16 matrix lies as strips of 64 columns."""

    def __init__(self, flat, shape, transposed=False):
        self.flat, self.shape, self.transposed = flat, list(shape), transposed

    def index(self, at):
        assert 0 <= at < self.shape[0]
        return Shared(self.flat.view(self.shape[0], -1)[int(at)], self.shape[1:])

    def _reinterpret(self, dtype, shape, layout):
        assert torch.Size(shape).numel() == len(self.flat)
        return Shared(self.flat, shape)

    def permute(self, order):
        return Shared(self.flat, self.shape, not self.transposed)

    def _view(self):
        if self.flat.dtype != torch.float16:
            return self.flat
        return self.flat.view(-1, self.shape[-2], 64).transpose(0, 1)

    def load(self, layout=None):
        loaded = self._view().reshape(self.shape).clone()
        return Value(loaded.T if self.transposed else loaded)

    def store(self, value):
        self._view().copy_(raw(value).reshape(self._view().shape))


class Barrier:
    def __init__(self, arrivals):
        self.arrivals, self.missing, self.bytes, self.phase = arrivals, arrivals, 0, 0

    def arrive(self, count=1, nbytes=0):
        self.missing, self.bytes = self.missing - count, self.bytes + nbytes
        assert self.missing >= 0
        if self.missing == self.bytes == 0:
            self.missing, self.phase = self.arrivals, 1 - self.phase


class Warp(threading.Thread):
    def __init__(self, machine, job, arguments):
        super().__init__(daemon=True)
        self.machine, self.job, self.arguments = machine, job, arguments
        self.turn, self.ready = threading.Semaphore(0), lambda: True
        self.products, self.stores, self.writes = [], [], []
        self.haste = machine.random.choice([1, 4, 30])

    def run(self):
        self.turn.acquire()
        try:
            self.job(*self.arguments)
            assert not self.stores + self.writes + self.products, "a warp left work unfinished"
        except Exception as error:
            self.machine.error = error
        self.machine.warps.remove(self)
        self.machine.turn.release()

    def pause(self, ready=lambda: True):
        self.ready = ready
        self.machine.turn.release()
        self.turn.acquire()


class Machine:
    """Its methods are the words of the language that take time or keep state."""

    def __init__(self, seed):
        self.random, self.turn = random.Random(seed), threading.Semaphore(0)
        self.warps, self.copies, self.barriers, self.error = [], [], {}, None
        self.memory = []

    def run(self):
        for warp in self.warps:
            warp.start()
        while self.warps and not self.error:
            ready = [warp for warp in self.warps if warp.ready()]
            assert ready or self.copies, "deadlock"
            if self.copies and (not ready or self.random.random() < 0.3):
                self.copies.pop(self.random.randrange(len(self.copies)))()
            else:
                self.random.choices(ready, [warp.haste for warp in ready])[0].turn.release()
                self.turn.acquire()
        if self.error:
            raise self.error

    def allocate_shared_memory(self, dtype, shape, layout):
        junk = torch.nan if dtype.is_floating() else -7
        self.memory.append(torch.full(shape, junk, dtype=DTYPES[dtype]).flatten())
        return Shared(self.memory[-1], shape)

    def warp_specialize(self, jobs, warps, registers):
        self.warps += [Warp(self, job, arguments) for job, arguments in jobs]

    def atomic_add(self, pointer, amount, sem, mask=True):
        warp, before = threading.current_thread(), pointer.load(mask)
        if sem == "acquire" and not torch.as_tensor(raw(amount)).any():
            # a warp that spins has nothing to do until a value changes
            memory, places, _ = pointer.reach(mask)
            seen = torch.as_tensor(pointer.address).tolist(), memory[places].tolist()
            if seen == getattr(warp, "seen", None):
                warp.pause(lambda: memory[places].tolist() != seen[1])
            warp.seen = seen
            return before
        warp.seen = None
        pointer.store(before + amount, mask)
        return before

    def init(self, barrier, arrivals):
        self.barriers[barrier.flat.data_ptr()] = Barrier(arrivals)

    def arrive(self, barrier, pred):
        if pred:
            self.barriers[barrier.flat.data_ptr()].arrive()
        if self.random.random() < 0.3:
            threading.current_thread().pause()

    def expect(self, barrier, nbytes):
        self.barriers[barrier.flat.data_ptr()].arrive(1, nbytes)

    def wait(self, barrier, phase, pred):
        barrier, phase = self.barriers[barrier.flat.data_ptr()], int(phase)
        if pred and barrier.phase == phase:
            threading.current_thread().pause(lambda: barrier.phase != phase)

    def async_copy_global_to_shared(self, source, corner, barrier, box):
        held, barrier = source.box(corner).clone(), self.barriers[barrier.flat.data_ptr()]
        box.flat.fill_(torch.nan)

        def finish():
            box.flat.zero_().view(64, 64)[: held.shape[0], : held.shape[1]] = held
            barrier.arrive(0, -box.flat.nbytes)

        self.copies.append(finish)

    def async_copy_shared_to_global(self, target, corner, box):
        threading.current_thread().stores.append((target.box(corner), box))

    async_load, async_store = async_copy_global_to_shared, async_copy_shared_to_global

    def store_wait(self, pending):
        warp = threading.current_thread()
        warp.pause()
        warp.writes += [(place, box.flat.view(64, 64).clone()) for place, box in warp.stores]
        warp.stores.clear()

    def inline_asm_elementwise(self, instruction, *arguments, **options):
        if instruction.startswith("cp.async.bulk.wait_group"):
            self.store_wait(0)
            while writes := threading.current_thread().writes:
                place, held = writes.pop()
                place.copy_(held[: place.shape[0], : place.shape[1]])

    def warpgroup_mma(self, left, right, sums, use_acc, is_async):
        later = Value(None)
        threading.current_thread().products.append(
            (later, left, right, sums if use_acc else Value(0.0))
        )
        return later

    def warpgroup_mma_wait(self, pending, deps):
        products = threading.current_thread().products
        while len(products) > pending:
            later, left, right, sums = products.pop(0)
            later.data = sums.data + left.load().data.float() @ right.load().data.float()
        return deps


class Descriptor:
    def __init__(self, described):
        self.tensor, self.block_type = described.base, types.SimpleNamespace(nbytes=2 * 64 * 64)

    def box(self, corner):
        plane, row, col = map(int, corner)
        assert min(plane, row, col) >= 0
        return self.tensor[plane, row : row + 64, col : col + 64]


def where(condition, a, b):
    condition, a, b = raw(condition), raw(a), raw(b)
    if isinstance(condition, torch.Tensor):
        return Value(torch.where(condition, a, b))
    return Value(a if condition else b)


def same(value=None, *arguments, **options):
    return value


WORDS = {
    "where": where,
    "minimum": lambda a, b: Value(min(raw(a), raw(b))),
    "maximum": lambda a, b: Value(max(raw(a), raw(b))),
    "cdiv": lambda a, b: (a + b - 1) // b,
    "sqrt": lambda a: Value(raw(a) ** 0.5),
    "sum": lambda a, axis: Value(raw(a).sum(axis)),
    "max": lambda a, axis: Value(raw(a).amax(axis)),
    "split": lambda a: tuple(map(Value, raw(a).unbind(-1))),
    "arange": lambda start, stop, layout: Value(torch.arange(start, stop, dtype=torch.int32)),
    "zeros": lambda shape, dtype, layout: Value(torch.zeros(shape, dtype=DTYPES[dtype])),
    "zeros_like": lambda a: Value(torch.zeros_like(raw(a))),
    "load": Pointer.load,
    "store": Pointer.store,
    "to_tensor": lambda a: Value(raw(a)),
    "static_range": range,
    **dict.fromkeys(("_reinterpret", "reinterpret"), Shared._reinterpret),
    **{
        name: getattr(tl, name)
        for name in (
            "float16",
            "bfloat16",
            "float32",
            "float64",
            "int32",
            "uint32",
            "int64",
            "pointer_type",
        )
    },
    **dict.fromkeys(("multiple_of", "convert_layout", "num_warps"), same),
    **dict.fromkeys(("BlockedLayout", "SliceLayout", "MBarrierLayout"), same),
    **dict.fromkeys(("fence_async_shared", "barrier", "thread_barrier"), same),
}


def translate(thing, language, modules):
    """A kernel, or what it refers to, with Triton's names bound to `language`."""
    if isinstance(thing, tl.constexpr):
        return thing.value
    if isinstance(thing, types.ModuleType):
        if thing.__name__.startswith("polarmesh"):
            return types.SimpleNamespace(**names_in(vars(thing), language, modules))
        return language
    if hasattr(thing, "fn"):
        return types.FunctionType(
            thing.fn.__code__,
            names_in(thing.fn.__globals__, language, modules),
            argdefs=thing.fn.__defaults__,
        )
    if isinstance(thing, types.FunctionType) and thing.__module__.startswith("triton"):
        return getattr(language, thing.__name__, thing)
    return thing


def names_in(namespace, language, modules):
    if namespace["__name__"] not in modules:
        names = modules[namespace["__name__"]] = {"__builtins__": __builtins__}
        names |= {key: translate(value, language, modules) for key, value in namespace.items()}
    return modules[namespace["__name__"]]


def run(launch, seed):
    machine = Machine(seed)
    timed = {name: getattr(machine, name) for name in vars(Machine) if name[0] != "_"}
    language, modules = types.SimpleNamespace(**WORDS, **timed), {}
    kernel = translate(launch.kernel, language, modules)
    arguments = {}
    for parameter in launch.kernel.params:
        value = launch.arguments[parameter.name]
        if isinstance(value, torch.Tensor):
            value = Pointer(value.data_ptr(), value.dtype)
        elif not parameter.is_constexpr:
            value = Value(value) if isinstance(value, int) else Descriptor(value)
        else:
            value = translate(value, language, modules)
        arguments[parameter.name] = value
    for _ in range(launch.programs):
        kernel(**arguments)
    machine.run()
