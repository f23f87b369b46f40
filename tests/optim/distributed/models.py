"""Small real models, and every way of splitting them over the ranks."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

import polarmesh as pm

BATCH = 12


def llama():
    sizes = {"hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2, "vocab_size": 50}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=12, use_cache=False))


def gpt2():
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 16, "vocab_size": 50}
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    tokens = {"bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(**sizes, **dropouts, **tokens, use_cache=False))


def convnet():
    return nn.Sequential(
        nn.Conv2d(3, 18, 3), nn.GroupNorm(2, 18), nn.GELU(),
        nn.Conv2d(18, 18, 3, groups=18), nn.GELU(),
        nn.Conv2d(18, 2, 1), nn.GELU(),
        nn.Conv2d(2, 16, 3), nn.Flatten(), nn.Linear(16 * 16, 10),
    )  # fmt: skip


MODELS = {"llama": llama, "gpt2": gpt2, "convnet": convnet}


def build(name, dtype, device):
    torch.manual_seed(0)
    return MODELS[name]().to(device, dtype)


def loss(name, model, step, dtype, device, share=slice(None)):
    generator = torch.Generator().manual_seed(step)
    if name == "convnet":
        images = torch.randn(BATCH, 3, 10, 10, generator=generator).to(device, dtype)
        labels = torch.randint(10, (BATCH,), generator=generator).to(device)
        return nn.functional.cross_entropy(model(images[share]), labels[share])
    tokens = torch.randint(50, (BATCH, 17), generator=generator).to(device)[share]
    return nn.functional.cross_entropy(model(tokens[:, :-1]).logits.mT, tokens[:, 1:])


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


class Meshes:
    """Made once, since each costs new process groups."""

    def __init__(self, device):
        size = dist.get_world_size()
        self.line = init_device_mesh(device.type, (size,))
        shape = (2, 2) if size == 4 else (size, 1) if size == 2 else (1, size)
        self.grid = init_device_mesh(device.type, shape, mesh_dim_names=("outer", "inner"))


class Split:
    """A model under one layout. `data` is this rank's place among those that split the batch."""

    def __init__(self, layout, model, meshes, comm):
        self.model = self.runner = model = copy.deepcopy(model)
        self.comm, self.averager, self.data = None, None, (comm.rank, comm.size)
        if layout == "averager":
            self.comm, self.averager = comm, pm.GradientAverager(model, comm)
        elif layout == "ddp":
            # Convolutions keep their channels last here, and are contiguous in the other layouts.
            self.runner = nn.parallel.DistributedDataParallel(
                model.to(memory_format=torch.channels_last)
            )
            self.comm = comm
        elif layout in ("fsdp", "hsdp"):
            shard(model, meshes.line if layout == "fsdp" else meshes.grid)
        elif layout == "tp":
            parallelise(model, meshes.line)
            self.data = 0, 1
        else:
            outer = meshes.grid["outer"]
            parallelise(model, meshes.grid["inner"])
            shard(model, outer)
            self.data = outer.get_local_rank(), outer.size()

    @property
    def share(self):
        index, count = self.data
        return slice(index * BATCH // count, (index + 1) * BATCH // count)

    def finish(self):
        if self.averager:
            self.averager.finish()


LAYOUTS = "averager", "ddp", "fsdp", "hsdp", "tp", "fsdp_tp"


def shard(model, mesh):
    for module in model.modules():
        if type(module).__name__ in ("LlamaDecoderLayer", "GPT2Block"):
            fully_shard(module, mesh=mesh)
    fully_shard(model, mesh=mesh)


def parallelise(model, mesh):
    if isinstance(model, LlamaForCausalLM):
        for layer in model.model.layers:
            styles = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
            styles |= {f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")}
            styles |= {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
            parallelize_module(layer, mesh, styles)
        return
    # torch has no style for these layers, so their weights are sharded and gathered for use.
    layers = [m for m in model.modules() if type(m).__name__ in ("Conv1D", "Conv2d")]
    for index, layer in enumerate(layers):
        wanted = (index + 1) % 2
        placement = Shard(wanted) if layer.weight.shape[wanted] % 2 == 0 else Replicate()
        layer.weight = nn.Parameter(distribute_tensor(layer.weight.detach(), mesh, [placement]))
        layer.forward = _gathering(layer)


def _gathering(layer):
    def forward(x):
        weight = layer.weight.full_tensor()
        if isinstance(layer, nn.Conv2d):
            return layer._conv_forward(x, weight, layer.bias)
        return x @ weight + layer.bias

    return forward
