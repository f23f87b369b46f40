"""`QKClip`: its arguments, its hooks and its step."""

import contextlib
import itertools
import math
import weakref
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from polarmesh.comm import Communicator
from polarmesh.ddp.averager import averaging_comm
from polarmesh.errors import PolarmeshError
from polarmesh.integrations import hf_attention
from polarmesh.integrations.hf_attention import OBSERVER
from polarmesh.optim import Muon
from polarmesh.optim.muon import newest_first
from polarmesh.qk_clip.finding import Layer, find_layers
from polarmesh.qk_clip.layouts import is_a
from polarmesh.qk_clip.masks import mask_from
from polarmesh.qk_clip.master_weights import has_master_copy
from polarmesh.qk_clip.notices import FROZEN, MASTER_WEIGHTS, LayerWarnings
from polarmesh.qk_clip.observer import Observer
from polarmesh.qk_clip.ranks import Ranks, ReplicasArgument, check_same
from polarmesh.qk_clip.scaling import RowScaling, targets_of
from polarmesh.qk_clip.torch_attention import observe_multihead


class QKClip:
    """Keeps attention logits bounded, by QK-clip (Kimi K2, arXiv 2507.20534).

    Call `step()` after the optimizer's. It scales the query and key weights of each head whose
    largest logit since the last step passed the threshold, by as much as would have kept it there.
    Hugging Face's attention layers and nn.MultiheadAttention are observed as they run. In your own,
    call `observe()`.

    Args:
        model: a model with attention layers, sharded or not.
        threshold: the largest logit that a head may keep.
        comm: the ranks that hold copies of the weights, beyond those of a DTensor's mesh. By
            default they are those of the Muon that steps them, of their GradientAverager, or of
            `model` if it is a DistributedDataParallel. "auto" is torch.distributed's default
            group; False is none.
        exclude: names of modules whose attention is to be left alone, with * for any text.
        layouts: for layers that are not recognised, by such a name: a dict with some of the names
            of their projections (`query`, `key`, `kv`, `qkv`), their sizes (`head_dim`, `heads`,
            `kv_heads`), and whether a fused projection is `interleaved` head by head.

    Raises:
        ValueError: naming every attention layer that it cannot clip, and that is not excluded.
    """

    def __init__(
        self,
        model: nn.Module,
        threshold: float = 100.0,
        comm: ReplicasArgument = None,
        *,
        exclude: Iterable[str] = (),
        layouts: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model is a {type(model).__name__}; pass the nn.Module")
        if not (isinstance(comm, Communicator | None) or comm is False or comm == "auto"):
            raise TypeError(
                f'comm is {comm!r}; pass what polarmesh.init() returned, "auto", False or None'
            )
        self._threshold: float
        self.threshold = threshold
        found = find_layers(model, exclude, layouts or {})
        self._layers = [(it.name, it.module, it.layout) for it in found if it.layout is not None]
        if isinstance(comm, Communicator) and comm.size > 1:
            sizes = [(name, *layout[:3]) for name, _, layout in self._layers]
            check_same(comm, repr((self.threshold, sizes)))
        self._model, self._comm = model, comm
        self._scaling: RowScaling | None = None
        self._ranks: Ranks | None = None
        self._notices = LayerWarnings([name for name, _, _ in self._layers])
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._has_looked_for_masters = False

        hooks = contextlib.ExitStack()
        self._detach = weakref.finalize(self, hooks.close)
        self._detach.atexit = False
        observers = [_attach(layer, hooks) for layer in found]
        self._observers = [observer for observer in observers if observer is not None]
        self._last: Tensor | None = None
        hooks.callback(_collect_optimizers(self._optimizers).remove)

    @property
    def threshold(self) -> float:
        """The largest logit that a head may keep. It may be changed between steps."""
        return self._threshold

    @threshold.setter
    def threshold(self, value: float) -> None:
        if isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0:
            raise ValueError(f"threshold is {value!r}; give a positive number, such as 100.0")
        self._threshold = float(value)

    def observe(
        self,
        module: nn.Module,
        q: Tensor | None = None,
        k: Tensor | None = None,
        *,
        max_logits: Tensor | None = None,
        attn_mask: Tensor | None = None,
        is_causal: bool | None = None,
        scale: float | None = None,
        window: int | None = None,
        document_ids: Tensor | None = None,
    ) -> None:
        """Note the logits of an attention layer, from within its `forward`.

        Args:
            module: the layer that holds the projections.
            q: queries after any rotary embedding, (batch, heads, length, head size).
            k: keys likewise. They may have fewer heads, and need not be repeated.
            max_logits: in place of all the other arguments, each query head's largest logit.
            attn_mask: as scaled_dot_product_attention takes it.
            is_causal: likewise, but by default the layer's own `is_causal`, if it has one.
            scale: likewise.
            window: a query sees only keys that are fewer than this many positions away.
            document_ids: (batch, length). A query sees only keys in its own run of equal ids.
        """
        if not hasattr(module, OBSERVER):
            raise ValueError(
                f"this {type(module).__name__} is none of the attention layers that QKClip found; "
                "pass the module that holds the projections, or describe it in `layouts`"
            )
        options = (q, k, attn_mask, is_causal, scale, window, document_ids)
        observer: Observer | None = getattr(module, OBSERVER)
        if max_logits is not None and all(option is None for option in options):
            if not isinstance(max_logits, Tensor) or max_logits.ndim != 1:
                raise ValueError("max_logits must be a tensor with one number for each query head")
            if observer is not None and observer.wants(module):
                observer.record(module, max_logits)
        elif max_logits is not None or q is None or k is None:
            raise TypeError("observe() takes either q and k with their mask, or max_logits alone")
        elif scale is not None and not scale > 0:
            raise ValueError(f"scale is {scale!r}; give the positive factor of the logits")
        elif observer is not None and observer.wants(module):
            causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
            mask = mask_from(q, k, attn_mask, causal, window, document_ids)
            observer.observe(module, q, k, scale, mask)

    @torch.no_grad()
    def step(self) -> None:
        """Clip the heads that passed the threshold since the last step. Every rank calls it."""
        pairs = zip(self._layers, self._observers, strict=True)
        if any(getattr(module, OBSERVER) is not observer for (_, module, _), observer in pairs):
            raise PolarmeshError(
                "This QKClip was closed, or a newer one has taken over its layers."
            )
        for observer in self._observers:
            observer.collect_replicas()
        scaling = self._current_scaling()
        optimizers = self._optimizers_of([target.parameter for target in scaling.targets])
        self._warn_of_master_weights(scaling)
        device = scaling.device
        unchecked = torch.zeros(2, dtype=torch.float32, device=device)
        maxima = [observer.maxima for observer in self._observers]
        outcomes = [it.check.outcome if it.check else unchecked for it in self._observers]
        joined = torch.cat([_on(device, part) for part in (*maxima, *outcomes)])
        self._current_ranks(scaling, optimizers).maximum(joined)
        self._last, outcome = joined.tensor_split([-2 * len(outcomes)])
        spared = outcome[0::2] > outcome[1::2]
        left_alone = self._with_frozen(spared, scaling)
        scaling.apply(self._last, self._threshold, left_alone, optimizers)
        for part in maxima:
            part.fill_(-math.inf)

        capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        if not capturing and self._notices.wants_more():
            largest = torch.stack([heads.amax() for heads in self.max_logits().values()])
            self._notices.post(torch.stack([largest == -math.inf, spared]))
        for observer in self._observers:
            if observer.check is not None and observer.name not in self._notices.unseen:
                observer.check.active = False

    def max_logits(self) -> dict[str, Tensor]:
        """By layer, each query head's largest logit in the last step, before it was clipped.

        They are the same on every rank, and lie on the device. A head that saw nothing has -inf.
        """
        if self._last is None:
            return {}
        by_layer = self._last.split_with_sizes([layout.heads for _, _, layout in self._layers])
        return {name: heads for (name, _, _), heads in zip(self._layers, by_layer, strict=True)}

    def close(self) -> None:
        """Stop observing the model. Dropping the last reference to the clip does the same."""
        self._detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """A layer may hold its clip. Its copy then holds the same one, which ignores it."""
        return self

    def _warn_of_master_weights(self, scaling: RowScaling) -> None:
        """Looks once, in the first step that clips after an optimizer has stepped."""
        if self._has_looked_for_masters or not self._optimizers or self._threshold == math.inf:
            return
        self._has_looked_for_masters = True
        weights = {target.layer: target.parameter for target in reversed(scaling.targets)}
        layers = [k for k in sorted(weights) if has_master_copy(weights[k], self._optimizers)]
        self._notices.say(MASTER_WEIGHTS, [self._layers[k][0] for k in layers], stacklevel=5)

    def _with_frozen(self, spared: Tensor, scaling: RowScaling) -> Tensor:
        weights = (it for it in scaling.targets if it.parameter.ndim > 1)
        if frozen := sorted({it.layer for it in weights if not it.parameter.requires_grad}):
            self._notices.say(FROZEN, [self._layers[layer][0] for layer in frozen], stacklevel=5)
            spared = spared.clone()
            for layer in frozen:
                spared[layer].fill_(True)
        return spared

    def _current_scaling(self) -> RowScaling:
        """Makes the scaling late, since trainers move and shard a model that they are given."""
        targets = targets_of(self._layers)
        devices = [it.maxima.device for it in self._observers if not it.maxima.is_meta]
        devices.append(targets[0].parameter.device)
        device = next((it for it in devices if it.type != "cpu"), devices[0])
        if self._scaling is None or not self._scaling.fits(targets, device):
            # After a forward pass with no backward, FSDP2 still shows its gathered copies.
            for module in self._model.modules():
                if is_a(module, "FSDPModule"):
                    module.reshard()  # type: ignore[operator]
            layouts = [layout for _, _, layout in self._layers]
            self._scaling, self._ranks = RowScaling(layouts, targets_of(self._layers), device), None
        return self._scaling

    def _optimizers_of(self, parameters: list[Tensor]) -> list[Muon]:
        """Returns the Muons that have stepped, or else the newest: GradScaler may skip steps."""
        muons = (it for it in self._optimizers if isinstance(it, Muon))
        if stepped := [it for it in muons if _holds(it, parameters)]:
            return stepped
        holders = (it for it in newest_first() if _holds(it, parameters))
        return list(itertools.islice(holders, 1))

    def _current_ranks(self, scaling: RowScaling, optimizers: list[Muon]) -> Ranks:
        parameters = [target.parameter for target in scaling.targets]
        comm = self._comm
        if comm is None:
            # Asking for the options settles comm="auto", if no step has.
            comms = (it._options().comm if it.comm == "auto" else it.comm for it in optimizers)
            known = (it for it in comms if isinstance(it, Communicator))
            comm = next(known, None) or averaging_comm(parameters)
        if self._ranks is None or self._ranks.replicas != comm:
            modules = self._model.modules()
            groups = (it.process_group for it in modules if isinstance(it, DistributedDataParallel))
            self._ranks = Ranks(parameters, comm, next(groups, None))
        return self._ranks


def _attach(layer: Layer, hooks: contextlib.ExitStack) -> Observer | None:
    module, observer = layer.module, None
    if layer.layout is not None:
        device = module.get_parameter(layer.layout.projections[0].weight).device
        torchs = type(module).forward is nn.MultiheadAttention.forward
        observer = Observer(layer.name, layer.layout, device, check=layer.guessed and not torchs)
        if torchs:
            hooks.callback(module.register_forward_hook(observe_multihead, with_kwargs=True).remove)
        if (registry := hf_attention.registry_of(module)) is not None:
            hooks.callback(hf_attention.wrap_lookup(registry))
        for handle in observer.check.attach(module) if observer.check else ():
            hooks.callback(handle.remove)
    setattr(module, OBSERVER, observer)

    # By weak reference, or a layer that holds its clip would keep both alive for ever.
    reference = weakref.ref(module)

    def forget() -> None:
        if (held := reference()) is not None and getattr(held, OBSERVER) is observer:
            setattr(held, OBSERVER, None)

    hooks.callback(forget)
    return observer


def _collect_optimizers(
    optimizers: weakref.WeakSet[Optimizer],
) -> torch.utils.hooks.RemovableHandle:
    """Notes every optimizer that steps, since it may hold more of a weight than the model does."""

    def note(optimizer: Optimizer, *_: object) -> None:
        optimizers.add(optimizer)

    return register_optimizer_step_post_hook(note)


def _holds(optimizer: Muon, parameters: list[Tensor]) -> bool:
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    return any(id(parameter) in held for parameter in parameters)


def _on(device: torch.device, part: Tensor) -> Tensor:
    """A layer that was made on the meta device, and has not run yet, has seen nothing."""
    if part.is_meta:
        return torch.full_like(part, -math.inf, device=device)
    return part.to(device, non_blocking=device.type == "cuda")
