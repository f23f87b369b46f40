"""What the cases of Muon across ranks share."""

import io
import itertools

import torch
from matrices import error
from models import Meshes, whole
from optim_helpers import give_gradients, parameters
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import polarmesh as pm

CASES = {}
FP16_ROUNDING = 1.5e-2
"""As for one process on the kernels."""
_ONLY_FOR_RANKS = "buffer_mib", "shard_state", "wire_bits"


def case(function):
    CASES[function.__name__] = function
    return function


class World:
    def __init__(self, comm, device, folder, backend):
        self.comm, self.device, self.folder = comm, device, folder
        self.rank, self.size, self.meshes = comm.rank, comm.size, Meshes(device)
        self.is_last, self.backend = self.rank == self.size - 1, backend
        self.defers = device.type == "cuda" or backend == "triton"
        """Whether the ranks learn of a difference only at the next step."""
        self.exact = (torch.float32, FP16_ROUNDING) if self.defers else (torch.float64, 1e-9)
        """The dtype that tests most here, and its tolerance: the kernels' or float64's."""

    def check_identical(self, tensors):
        flat = torch.cat([whole(t).flatten().view(torch.uint8) for t in tensors])
        assert (self.comm.all_gather(flat[None]) == flat).all(), "the ranks hold different bits"


class Pair:
    """The same parameters, spread over the ranks and whole, each with its optimizer.

    A spec is (shape, placements, group options); None for placements gives a replica under `comm`.
    """

    def __init__(self, world, specs, dtype=torch.float64, mesh=None, **options):
        self.world, self.mesh = world, mesh or world.meshes.line
        self.twins = parameters(*(spec[0] for spec in specs), device=world.device, dtype=dtype)
        self.start = [whole(twin).double() for twin in self.twins]
        self.params = [
            nn.Parameter(self.spread(twin.detach(), spec[1]))
            for twin, spec in zip(self.twins, specs, strict=True)
        ]
        comm = world.comm if any(spec[1] is None for spec in specs) else None
        ours, theirs = (
            [{"params": [p], **dict(*spec[2:])} for p, spec in zip(side, specs, strict=True)]
            for side in (self.params, self.twins)
        )
        backend = "auto" if dtype == torch.float64 else world.backend
        self.optimizer = pm.Muon(ours, 0.05, comm=comm, backend=backend, **options)
        alone = {key: value for key, value in options.items() if key not in _ONLY_FOR_RANKS}
        self.reference = pm.Muon(theirs, 0.05, **alone)

    def spread(self, tensor, placements):
        if placements is None:
            return tensor.clone()
        return distribute_tensor(tensor.clone(), self.mesh, placements, src_data_rank=None)

    def give_gradients(self, step, scale=1.0):
        give_gradients(self.twins, step, scale)
        for param, twin in zip(self.params, self.twins, strict=True):
            param.grad = self.spread(twin.grad, getattr(param, "placements", None))

    def step(self):
        self.optimizer.step()
        self.reference.step()

    def run(self, steps, scale=1.0):
        for step in steps:
            self.give_gradients(step, scale)
            self.step()
        return self

    def check(self, tolerance=1e-9):
        sides = self.exact(self.optimizer, self.params), self.exact(self.reference, self.twins)
        for index, (start, *ends) in enumerate(zip(self.start, *sides, strict=True)):
            ours, theirs = (end - start for end in ends)
            distance = error(ours, theirs) if theirs.any() else ours.abs().max()
            assert distance < tolerance, (index, distance)
        self.world.check_identical(self.params)

    def exact(self, optimizer, params):
        state = optimizer.full_state_dict()["state"] if params[0].itemsize < 4 else {}
        residuals = (state.get(k, {}).get("residual", torch.zeros(())) for k in range(len(params)))
        return [whole(p).double() + r.to(p.device) for p, r in zip(params, residuals, strict=True)]


CUTS = [
    ((18, 10), {}),
    ((2, 9), {}),
    ((48, 16), {"split": (32, 8, 8)}),
    ((16, 48), {"split": 3, "transposed": True}),
    ((16, 24), {"split": 2, "split_axis": "in"}),
    ((4, 16, 32), {}),
    ((2, 3, 8, 12), {"stacked": True, "split": 2}),
    ((6, 5, 3, 3), {}),
    ((16, 1, 3, 3), {"split": 2}),
    ((7, 6), {"use_muon": False}),
    ((2,), {}),
]


def every_placement(axes):
    for shape, options in CUTS:
        choices = [Replicate(), *map(Shard, range(len(shape)))]
        for placements in itertools.product(choices, repeat=axes):
            yield shape, placements, options
        if axes == 1:
            yield shape, None, options


MIXED = [
    ((2, 9), [Shard(0)]), ((18, 10), [Shard(1)], {"split": 2}), ((8, 8), None),
    ((8, 8), [Replicate()]), ((2,), [Shard(0)]), ((9,), None), ((8, 8), [Shard(0)]),
]  # fmt: skip


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)
