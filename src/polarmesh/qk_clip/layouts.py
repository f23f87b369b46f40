"""Which rows of an attention layer's projections make which head's queries and keys."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_PROJECTIONS = {
    "query": re.compile(r"(to_|w_?|c_|linear_)?q(_proj(_weight)?|_lin(ear)?|_attn)?|query(_proj)?"),
    "key": re.compile(r"(to_|w_?|c_|linear_)?k(_proj(_weight)?|_lin(ear)?)?|key(_proj)?"),
    "kv": re.compile(r"(to_|w_?)?kv(_proj)?"),
    "qkv": re.compile(
        r"(to_|w_?|linear_)?qkv(_proj)?|c_attn|in_proj_weight|w_pack|query_key_value"
    ),
    "latent_query": re.compile(r"q_b_proj|wq_b"),
    "latent_kv": re.compile(r"kv_b_proj|wkv_b"),
}
_SIZES = {
    "head_dim": ("head_dim", "head_size", "attention_head_size", "d_head", "key_value_proj_dim"),
    "heads": ("num_heads", "num_attention_heads", "n_heads", "n_head", "heads"),
    "kv_heads": ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_kv_head", "kv_heads"),
}
_LATENT_SIZES = ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
_OF_QUERIES_OR_KEYS = re.compile(r"(\w+_)?(s?qk|q|k|query|key)(_\w+|norm)?|(pos_)?bias_u")
_NORM = re.compile(r"norm|(^|_)ln(_|$)")

FIELDS = ("query", "key", "kv", "qkv", *_SIZES, "interleaved")
"""What a user may say of a layer."""


class UnclippableError(ValueError):
    """Says why, as the rest of a sentence that begins with the layer's name."""


class Projection(NamedTuple):
    """A linear layer that makes queries or keys, and how clipping scales each of its rows."""

    weight: str
    """The weight's name within the attention layer."""
    bias: str | None
    dim: int
    """The weight's dimension of outputs, which are called rows here."""
    groups: Tensor
    """For each row, the key head whose factor it takes."""
    halves: Tensor
    """For each row, twice the power of that factor: 0, 1 or 2."""


class HeadLayout(NamedTuple):
    """How an attention layer divides its projections into heads."""

    heads: int
    kv_heads: int
    head_dim: int
    projections: tuple[Projection, ...]
    """The projection of the queries comes first."""
    divisible: bool
    """Whether equal runs of the first projection's rows hold equally many query heads."""
    latent: bool = False


def projections_of(module: nn.Module) -> dict[str, str]:
    """The names of the children and parameters that look like projections, by their part."""
    found = {
        part: name
        for name in _members(module)
        for part, pattern in _PROJECTIONS.items()
        if pattern.fullmatch(name.lower())
    }
    if "query" in found and found.get("qkv") == "c_attn":  # GPT-2's cross-attention
        found["kv"] = found.pop("qkv")
    return found


def layout_of(module: nn.Module, given: Mapping[str, Any]) -> HeadLayout:
    """What the user has not `given` is read from the layer's names and attributes."""
    names = {part: given[part] for part in _PROJECTIONS if part in given} or projections_of(module)
    if not given:
        _refuse_other_terms(module, names)
    if "latent_kv" in names:
        return _latent(module, names)
    sizes = {size: given.get(size) or _number(module, labels) for size, labels in _SIZES.items()}
    if "qkv" in names:
        return _fused(module, names["qkv"], sizes, given.get("interleaved"))
    if "query" in names and ("key" in names or "kv" in names):
        return _separate(module, names, sizes)
    raise UnclippableError(
        "has no projections of queries and keys by any known name; name them in `layouts`"
    )


def _separate(
    module: nn.Module, names: Mapping[str, str], sizes: Mapping[str, int | None]
) -> HeadLayout:
    query, key = (_Rows(module, name) for name in (names["query"], names.get("key") or names["kv"]))
    size = sizes["head_dim"] or (query.count // sizes["heads"] if sizes["heads"] else None)
    if not size:
        raise UnclippableError("does not say how large a head is; give `head_dim` in `layouts`")
    parts = 1 if "key" in names else 2
    heads, kv_heads = query.count // size, key.count // (parts * size)
    if query.count % size or key.count % (parts * size) or not kv_heads or heads % kv_heads:
        raise _misfit(f"{query.count} rows of queries and {key.count} of keys", f"size {size}")
    queries = query.repeating(kv_heads, [(heads // kv_heads * size, 1)])
    keys = key.in_runs([(kv_heads, size, 1), (kv_heads, size * (parts - 1), 0)])
    return HeadLayout(heads, kv_heads, size, (queries, keys), divisible=True)


def _fused(
    module: nn.Module, name: str, sizes: Mapping[str, int | None], interleaved: bool | None
) -> HeadLayout:
    if is_a(module, "CodeGenAttention"):
        raise UnclippableError(f"keeps queries, values and keys in an order of its own in {name}")
    rows = _Rows(module, name)
    size, heads, kv_heads = sizes["head_dim"], sizes["heads"], sizes["kv_heads"]
    if getattr(module, "multi_query", False) and not hasattr(module, "num_kv_heads"):
        kv_heads = 1
    if not heads and size:
        heads = rows.count // size - 2 * kv_heads if kv_heads else rows.count // (3 * size)
    if not heads:
        raise UnclippableError("does not say how many heads it has; give `heads` in `layouts`")
    kv_heads = kv_heads or heads
    size = size or rows.count // (heads + 2 * kv_heads)
    if rows.count != (heads + 2 * kv_heads) * size or heads % kv_heads:
        raise _misfit(f"{rows.count} rows in {name}", f"size {size}, {heads} of them for queries")
    if interleaved is None:
        interleaved = (
            name in ("query_key_value", "linear_qkv")  # GPT-NeoX, Falcon; Megatron
            or (name == "c_attn" and hasattr(module, "multi_query"))  # GPTBigCode
            or is_a(module, "InternLM2Attention")
        )
    group = heads // kv_heads * size
    if interleaved:
        projection = rows.repeating(kv_heads, [(group + size, 1), (size, 0)])
    else:
        projection = rows.in_runs([(kv_heads, group, 1), (kv_heads, size, 1), (kv_heads, size, 0)])
    return HeadLayout(heads, kv_heads, size, (projection,), divisible=interleaved)


def _latent(module: nn.Module, names: Mapping[str, str]) -> HeadLayout:
    plain, rotary, value = (getattr(module, name, None) for name in _LATENT_SIZES)
    query_name = names.get("latent_query") or names.get("query")
    if plain is None or rotary is None or value is None or query_name is None:
        raise UnclippableError(
            f"looks like latent attention, but lacks one of {', '.join(_LATENT_SIZES)}, or a "
            "projection of queries"
        )
    query, kv = _Rows(module, query_name), _Rows(module, names["latent_kv"])
    heads = query.count // (plain + rotary)
    if (query.count, kv.count) != (heads * (plain + rotary), heads * (plain + value)):
        raise _misfit(f"{query.count} and {kv.count} rows", f"sizes {plain}, {rotary} and {value}")
    # All heads share the rotary key, so the rotary query takes the whole factor.
    queries = query.repeating(heads, [(plain, 1), (rotary, 2)])
    keys = kv.repeating(heads, [(plain, 1), (value, 0)])
    return HeadLayout(heads, heads, plain + rotary, (queries, keys), divisible=True, latent=True)


def _refuse_other_terms(module: nn.Module, names: Mapping[str, str]) -> None:
    """The logits must be proportional to the rows that are scaled."""
    harmless = set(names.values())
    if "latent_query" in names:  # these come before the projection that is scaled
        harmless |= {"q_a_proj", "q_a_layernorm", "q_norm"}
    for name in _members(module):
        if name in harmless or not _OF_QUERIES_OR_KEYS.fullmatch(name.lower()):
            continue
        if _NORM.search(name.lower()):
            raise UnclippableError(
                f"normalises its queries or keys ({name}), which undoes any scaling"
            )
        raise UnclippableError(f"has {name}, whose part in the logits is unknown")


class _Rows:
    """One projection, before its rows are given to heads."""

    def __init__(self, module: nn.Module, name: str) -> None:
        member = _members(module).get(name)
        weight: Tensor
        self.dim = 0
        if isinstance(member, nn.Module):
            parameters = dict(member.named_parameters())
            if not parameters.keys() <= {"weight", "bias"} or "weight" not in parameters:
                raise UnclippableError(
                    f"has a {type(member).__name__} as {name}, with an adapter, a parametrisation "
                    "or a quantised weight"
                )
            weight, self.weight = parameters["weight"], f"{name}.weight"
            self.bias = f"{name}.bias" if "bias" in parameters else None
            self.dim = int(is_a(member, "Conv1D"))  # Hugging Face's, stored transposed
        elif member is None:
            raise UnclippableError(f"has no {name}")
        else:
            weight, self.weight, self.bias = member, name, None
            if name == "in_proj_weight" and getattr(module, "in_proj_bias", None) is not None:
                self.bias = "in_proj_bias"
            elif name != "in_proj_weight" and getattr(module, "in_proj_bias", None) is not None:
                raise UnclippableError("has separate projections but one bias for them all")
        if weight.ndim != 2 or not weight.is_floating_point() or weight.itemsize < 2:
            raise UnclippableError(
                f"has {self.weight} as {weight.dtype} {tuple(weight.shape)}, which is no matrix of "
                "16 bits or more (FSDP1 flattens weights; FSDP2 does not)"
            )
        if not weight.requires_grad:
            raise UnclippableError(f"has {self.weight} frozen, and clipping would change it")
        self.count = weight.shape[self.dim]

    def repeating(self, groups: int, parts: Sequence[tuple[int, int]]) -> Projection:
        """Group after group, each with the same `parts`: (rows, halves)."""
        return self._listed([(group, *part) for group in range(groups) for part in parts])

    def in_runs(self, runs: Sequence[tuple[int, int, int]]) -> Projection:
        """Run after run, each through all the groups: (groups, rows of each, halves)."""
        return self._listed([(group, *part) for count, *part in runs for group in range(count)])

    def _listed(self, pieces: Sequence[tuple[int, ...]]) -> Projection:
        groups, rows, halves = torch.tensor(pieces, device="cpu").T
        by_row = groups.repeat_interleave(rows), halves.repeat_interleave(rows)
        return Projection(self.weight, self.bias, self.dim, *by_row)


def is_a(module: nn.Module, name: str) -> bool:
    """Compares the class's name, so that its library need not be imported."""
    return any(base.__name__ == name for base in type(module).__mro__)


def _members(module: nn.Module) -> dict[str, nn.Module | Tensor]:
    members: list[tuple[str, nn.Module | Tensor]]
    members = [*module.named_children(), *module.named_parameters(recurse=False)]
    return {name: it for name, it in members if not isinstance(it, nn.Identity | nn.Dropout)}


def _number(module: nn.Module, names: Sequence[str]) -> int | None:
    for source in (module, getattr(module, "config", None)):
        for name in names:
            if type(value := getattr(source, name, None)) is int and value > 0:
                return value
    return None


def _misfit(rows: str, heads: str) -> UnclippableError:
    return UnclippableError(
        f"has {rows}, which do not divide into heads of {heads}; give its sizes in `layouts`"
    )
