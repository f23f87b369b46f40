import copy
import gc
import io
import math
import weakref

import pytest
import torch
from attention_models import WIDTH, Attention, factors, watch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import CheckpointPolicy, checkpoint
from torch.utils.checkpoint import create_selective_checkpoint_contexts as selective

import polarmesh as pm
from polarmesh.kernels.attention import torch_twin

pytestmark = pytest.mark.filterwarnings("error:QKClip")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def batch(dtype=torch.float32, device="cpu"):
    return 3 * torch.randn(2, 9, WIDTH, dtype=dtype, device=device)


def largest(layer, x):
    return layer.logits(x).amax((0, 2, 3))


@pytest.mark.parametrize(
    ("kind", "kv_heads"),
    [("latent", 4)]
    + [(kind, n) for kind in ("separate", "kv", "fused", "interleaved") for n in (4, 2, 1)],
)
def test_each_heads_logits_are_scaled_by_its_factor_and_nothing_else_is(kind, kv_heads):
    layer, x = Attention(kind, kv_heads=kv_heads).double(), batch(torch.float64)
    before, values, found = layer.logits(x), layer.project(x)[2], largest(layer, x)
    threshold = found.view(kv_heads, -1).amax(1).mean().item() * 0.99
    clip = watch(layer, pm.QKClip(layer, threshold))
    layer(x)
    clip.step()
    gamma = factors(found, kv_heads, threshold)
    assert gamma.min() < 1
    assert kv_heads == 1 or gamma.max() == 1
    torch.testing.assert_close(clip.max_logits()[""], found.float())
    torch.testing.assert_close(layer.logits(x), before * gamma[:, None, None], rtol=0, atol=1e-5)
    assert torch.equal(layer.project(x)[2], values)


def test_queries_and_keys_share_the_factor_as_in_the_paper():
    layer = Attention("latent", heads=2, kv_heads=2)
    before = copy.deepcopy(layer)
    clip = pm.QKClip(layer)
    clip.observe(layer, max_logits=torch.tensor([400.0, 100.0]))
    clip.step()
    for name, expected in {
        "wq": [0.5] * 4 + [0.25] * 2 + [1] * 6,
        "wkv_b": [0.5] * 4 + [1] * 16,
        "wkv_a": [1] * 18,
    }.items():
        now, then, expected = getattr(layer, name), getattr(before, name), torch.tensor(expected)
        assert torch.equal(now.weight, then.weight * expected[:, None])
        assert torch.equal(now.bias, then.bias * expected)


@pytest.mark.parametrize("per_head", [False, True])
def test_a_hyperball_does_not_undo_it(per_head):
    layer, x = Attention("separate"), batch()
    optimizer = pm.Muon.for_model(layer, 1e-9, hyperball=True, per_head=per_head)
    threshold = largest(layer, x).median().item() / 2
    clip = watch(layer, pm.QKClip(layer, threshold))
    layer(x).sum().backward()
    optimizer.step()
    clip.step()
    clipped = largest(layer, x)
    optimizer.step()
    torch.testing.assert_close(largest(layer, x), clipped)

    radii = [state["hyperball_radius"] for state in optimizer.state.values() if "step" not in state]
    clip.step()  # It has seen no logits since, so it clips nothing.
    assert all(radius.all() for radius in radii)


def test_logits_that_explode_without_it_stay_bounded_with_it():
    """Recalling the previous token rewards ever sharper attention, and no decay opposes it."""

    def train(threshold):
        torch.manual_seed(0)
        layer = Attention(heads=2, kv_heads=2, head_dim=16)
        model = nn.Sequential(
            nn.Embedding(8, WIDTH), layer, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 8)
        )
        optimizer = pm.Muon.for_model(model, lr=0.1, weight_decay=0)
        clip = watch(model, pm.QKClip(model, threshold)) if threshold else None
        peaks, losses = [], []
        for _ in range(130):
            tokens = torch.randint(8, (16, 10))
            peaks.append(largest(layer, model[0](tokens)).max().item())
            loss = functional.cross_entropy(model(tokens)[:, 1:].mT, tokens[:, :-1])
            losses.append(loss.item())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if clip:
                clip.step()
        return max(peaks), min(losses[-30:])

    (free, _), (clipped, loss) = train(None), train(50.0)
    assert free > 250
    assert clipped < 65  # the threshold, and what one step and a new batch can add
    assert loss < math.log(8) / 10


def test_the_maximum_is_over_micro_batches_and_starts_anew():
    layer, batches = Attention(), [batch() for _ in range(3)]
    clip = watch(layer, pm.QKClip(layer))
    assert clip.max_logits() == {}
    for x in batches:
        layer(x).sum().backward()
    with torch.no_grad():
        layer.eval()(100 * batch())
    clip.step()
    first = clip.max_logits()[""]
    layer(batches[0] / 2)  # in eval mode, but with gradients
    clip.step()
    torch.testing.assert_close(first, largest(layer, torch.cat(batches)))
    torch.testing.assert_close(clip.max_logits()[""], largest(layer, batches[0] / 2))


@pytest.mark.parametrize("kind", ["reentrant", "plain", "selective"])
def test_a_checkpointed_layer_is_measured_once(kind, monkeypatch):
    calls, measure = [], torch_twin.raise_max_logits
    monkeypatch.setattr(torch_twin, "raise_max_logits", lambda *a: calls.append(measure(*a)))
    layer, x = Attention(), batch().requires_grad_()
    (expected,) = torch.autograd.grad(layer(x).square().sum(), x)
    clip = watch(layer, pm.QKClip(layer))
    options = {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        saved = (
            torch.ops.aten.addmm.default,
            torch.ops.aten.bmm.default,
            torch.ops.aten.amax.default,
        )
        keep, redo = CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_RECOMPUTE
        options["context_fn"] = lambda: selective(
            lambda _, op, *a, **k: keep if op in saved else redo
        )
    checkpoint(layer, x, **options).square().sum().backward()
    clip.step()
    assert len(calls) == 1
    torch.testing.assert_close(x.grad, expected)
    torch.testing.assert_close(clip.max_logits()[""], largest(layer, x))


def test_layers_compile_whole_and_share_one_graph():
    model, graphs = nn.Sequential(Attention("fused"), Attention("fused")), []
    clip = watch(model, pm.QKClip(model))

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    @torch.compile(backend=backend, fullgraph=True)
    def run(layer, x):
        return checkpoint(layer, x, use_reentrant=False)

    for _ in range(2):
        x = batch().requires_grad_()
        for layer in model:
            run(layer, x).sum().backward()
        clip.step()
        for name, layer in model.named_children():
            torch.testing.assert_close(clip.max_logits()[name], largest(layer, x))
    assert len(graphs) == 1


def test_16_bit_weights_keep_their_residuals_in_place(path):
    dtype = torch.bfloat16
    layer = Attention().to(path.device, dtype)
    clip = pm.QKClip(layer)
    parameters = [layer.wq.weight, layer.wq.bias]
    optimizer = pm.Muon(parameters, lr=0.01, backend="torch", state_bits=32)
    layer(batch(dtype, path.device)).sum().backward()
    optimizer.step()
    residuals = [optimizer.state[p]["residual"] for p in parameters]
    before = [p.detach() + residual for p, residual in zip(parameters, residuals, strict=True)]
    # So near the threshold that a weight scaled by itself would round back to what it was.
    clip.observe(layer, max_logits=torch.tensor([100.02, 0, 5, 50], device=path.device))
    clip.step()
    for p, residual, whole in zip(parameters, residuals, before, strict=True):
        assert optimizer.state[p]["residual"] is residual
        assert residual.any()
        torch.testing.assert_close((p + residual)[:12], whole[:12] / 1.0002**0.5, rtol=1e-6, atol=0)
        assert torch.equal((p + residual)[12:], whole[12:])
        assert torch.equal((p + residual).to(dtype), p)


@pytest.mark.parametrize(("bits", "dtype"), [(16, torch.bfloat16), (8, torch.int8)])
def test_narrow_residuals_are_scaled_with_their_weights(path, bits, dtype):
    layer = Attention().to(path.device, torch.bfloat16)
    clip, parameters = pm.QKClip(layer), [layer.wq.weight, layer.wq.bias]
    optimizer = pm.Muon(parameters, lr=0.01, backend="torch", state_bits=bits)
    layer(batch(torch.bfloat16, path.device)).sum().backward()
    optimizer.step()

    def true_weights():
        state = optimizer.state_dict()["state"]
        return [
            p.detach().float() + state[k]["residual"].to(p.device) for k, p in enumerate(parameters)
        ]

    for logit in 100.05, 300.0:  # the first would not move a weight by itself
        before = true_weights()
        clip.observe(layer, max_logits=torch.tensor([logit, 0, 5, 50], device=path.device))
        clip.step()
        for old, new in zip(before, true_weights(), strict=True):
            expected = old[:12] * (100 / logit) ** 0.5
            torch.testing.assert_close(new[:12], expected, rtol=2**-15, atol=0)
            assert torch.equal(new[12:], old[12:])
    assert {optimizer.state[p]["residual"].dtype for p in parameters} == {dtype}


def test_a_layer_that_is_frozen_later_is_named_and_left_alone_until_it_thaws():
    layer = Attention(kv_heads=4)
    before, clip = layer.wq.weight.clone(), pm.QKClip(layer)
    layer.wk.requires_grad_(False)
    clip.observe(layer, max_logits=torch.full((4,), 400.0))
    with pytest.warns(UserWarning, match="leaves '' alone.*frozen") as caught:
        clip.step()
    assert caught[0].filename == __file__
    assert torch.equal(layer.wq.weight, before)
    layer.wk.requires_grad_(True)
    clip.observe(layer, max_logits=torch.full((4,), 400.0))
    clip.step()
    assert torch.equal(layer.wq.weight, before / 2)


def test_logits_that_overflowed_leave_the_weights_alone():
    layer = Attention(kv_heads=4)
    before, clip = layer.wq.weight.clone(), pm.QKClip(layer)
    clip.observe(layer, max_logits=torch.tensor([math.inf, math.nan, -500, 400]))
    clip.observe(layer, max_logits=torch.tensor([1, 1, -600, math.nan]))
    clip.step()
    assert clip.max_logits()[""].tolist() == [math.inf, 1, -500, 400]
    assert torch.equal(layer.wq.weight, torch.cat([before[:18], before[18:] / 2]))


def test_observe_takes_the_masks_that_attention_takes():
    layer = Attention(heads=32, kv_heads=32)
    q, k = torch.randn(2, 2, 32, 9, 6)
    clip = pm.QKClip(layer, math.inf, layouts={"": {"head_dim": 6}})
    apart = torch.arange(9)[:, None] - torch.arange(9)
    ids = torch.tensor([[7, 7, 7, 2, 2, 2, 7, 7, 7], [0, 0, 0, 0, 1, 1, 1, 1, 1]])
    runs = torch.tensor([[0, 0, 0, 1, 1, 1, 2, 2, 2], [0, 0, 0, 0, 1, 1, 1, 1, 1]])
    random, padding = torch.rand(9, 9) < 0.3, torch.rand(2, 1, 1, 9) < 0.5
    for options, allowed in [
        ({}, apart >= 0),
        ({"window": 2}, (apart >= 0) & (apart < 2)),
        ({"window": 2, "is_causal": False}, apart.abs() < 2),
        ({"document_ids": ids}, (apart >= 0) & (runs[:, None, :, None] == runs[:, None, None])),
        ({"attn_mask": random, "is_causal": False}, random),
        ({"attn_mask": padding.float().log()}, (apart >= 0) & padding),
    ]:
        clip.observe(layer, q, k, scale=0.5, **options)
        clip.step()
        expected = (q @ k.mT / 2).masked_fill(~allowed, -math.inf).amax((0, 2, 3))
        torch.testing.assert_close(clip.max_logits()[""], expected)


@pytest.mark.parametrize("batch_first", [False, True])
def test_torchs_own_attention_is_observed_and_clipped(batch_first):
    model = nn.TransformerEncoderLayer(WIDTH, 4, 8, dropout=0.0, batch_first=batch_first)
    attention, x = model.self_attn, batch()
    nn.init.normal_(attention.in_proj_bias)
    hidden, padding = torch.ones(9, 9).triu(1) > 0, torch.arange(9) > torch.tensor([[8], [3]])

    def expected():
        rows = functional.linear(x, attention.in_proj_weight, attention.in_proj_bias).detach()
        q, k, _ = rows.view(2, 9, 3, 4, 4).permute(2, 0, 3, 1, 4)
        return (
            (q @ k.mT / 2).masked_fill(hidden | padding[:, None, None], -math.inf).amax((0, 2, 3))
        )

    before = expected()
    clip = pm.QKClip(model, before.mean().item())
    model(x if batch_first else x.transpose(0, 1), hidden, padding)
    clip.step()
    torch.testing.assert_close(clip.max_logits()["self_attn"], before)
    torch.testing.assert_close(expected(), before.clamp(max=clip.threshold))


def test_a_model_may_be_given_its_memory_later():
    with torch.device("meta"):
        layer = Attention()
    clip = watch(layer, pm.QKClip(layer, 1.0))
    layer.to_empty(device="cpu").load_state_dict(Attention().state_dict())
    layer(x := batch())
    clip.step()
    assert largest(layer, x).max().item() == pytest.approx(1.0)


def test_copies_are_not_observed_and_the_model_can_be_saved():
    model, x = nn.Sequential(Attention(), nn.TransformerEncoderLayer(WIDTH, 4, 8)), batch()
    keys = list(model.state_dict())
    clip = pm.QKClip(model)
    torch.save(model, file := io.BytesIO())
    watch(model, clip)
    file.seek(0)
    model(x)
    for other in copy.deepcopy(model), torch.load(file, weights_only=False):
        other(100 * x)
    clip.step()
    assert list(model.state_dict()) == keys
    torch.testing.assert_close(clip.max_logits()["0"], largest(model[0], x))
    assert clip.max_logits()["1.self_attn"].max() < 100


def test_a_closed_or_replaced_clip_says_so_and_a_dropped_one_is_freed():
    layer = Attention()
    old = pm.QKClip(layer)
    with watch(layer, pm.QKClip(layer)) as new:
        with pytest.raises(pm.PolarmeshError, match="newer one"):
            old.step()
        old.close()
        layer(batch())
        new.step()
    layer(batch())
    with pytest.raises(pm.PolarmeshError, match="closed"):
        new.step()
    reference = weakref.ref(watch(layer, pm.QKClip(layer)))
    del layer, old, new
    gc.collect()
    assert reference() is None


def test_bad_arguments_are_named():
    layer, q = Attention(), torch.randn(2, 4, 9, 6)
    clip = pm.QKClip(layer)
    for call, message in [
        (lambda: pm.QKClip(layer.parameters()), "pass the nn.Module"),
        (lambda: pm.QKClip(layer, 0), "positive number"),
        (lambda: pm.QKClip(layer, math.nan), "positive number"),
        (lambda: pm.QKClip(layer, comm="nccl"), "polarmesh.init"),
        (lambda: clip.observe(layer.wq, q, q), "none of the attention layers"),
        (lambda: clip.observe(layer, q), "either q and k"),
        (lambda: clip.observe(layer, q, q, max_logits=torch.ones(4)), "either q and k"),
        (lambda: clip.observe(layer, max_logits=torch.ones(2, 4)), "each query head"),
        (lambda: clip.observe(layer, max_logits=torch.ones(2)), "4 query heads, and 2"),
        (lambda: clip.observe(layer, *[q.transpose(1, 2)] * 2), "second dimension"),
        (lambda: clip.observe(layer, q[0], q[0]), r"\(batch, heads, length, 6\)"),
        (lambda: clip.observe(layer, q, q, attn_mask=torch.ones(9, 8)), "broadcasts"),
        (lambda: clip.observe(layer, q, q, attn_mask=object()), "FlexAttention"),
        (lambda: clip.observe(layer, q, q, document_ids=torch.ones(9)), "document_ids"),
        (lambda: clip.observe(layer, q, q, window=0), "positive int"),
        (lambda: clip.observe(layer, q, q, scale=-1.0), "positive factor"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@pytest.mark.gpu
def test_the_host_never_waits_and_a_step_can_be_captured():
    layer = Attention(head_dim=16).to("cuda", torch.bfloat16)
    clip, x = watch(layer, pm.QKClip(layer, 1.0)), batch(torch.bfloat16, "cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(3):
            layer(x).sum().backward()
            clip.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), torch.no_grad():
        layer(x)
        clip.step()
    x.mul_(4)
    assert largest(layer, x).max() > 4
    graph.replay()
    assert largest(layer, x).max().item() == pytest.approx(1.0, rel=0.05)


def test_a_loaded_residual_is_scaled_before_the_optimizer_has_stepped():
    layer = Attention().bfloat16()
    trained = pm.Muon([layer.wk.weight], lr=0.01)
    layer(batch(torch.bfloat16)).sum().backward()
    trained.step()
    resumed = pm.Muon([layer.wk.weight])
    resumed.load_state_dict(trained.state_dict())

    def true_weight():
        return layer.wk.weight.float() + resumed.state_dict()["state"][0]["residual"]

    before, clip = true_weight(), pm.QKClip(layer)
    clip.observe(layer, max_logits=torch.full((4,), 130.0))
    clip.step()
    torch.testing.assert_close(true_weight(), before * (100 / 130) ** 0.5, rtol=1e-4, atol=1e-7)


def test_data_parallel_replicas_on_other_devices_lose_no_maxima():
    """A second CPU stands in for a second GPU."""

    class OnSecondDevice(torch.Tensor):
        device = torch.device("cpu", 1)

    layer = Attention()
    clip = pm.QKClip(layer, math.inf)
    replicas = [layer._replicate_for_data_parallel() for _ in range(2)]
    for scale in 2.0, 1.0:
        first, second = scale * torch.tensor([[1.0, 5, 2, 0], [4, 1, 3, 0]])
        clip.observe(replicas[0], max_logits=first)
        clip.observe(replicas[1], max_logits=second.as_subclass(OnSecondDevice))
        clip.observe(replicas[0], max_logits=first - 1)
        clip.step()
        assert torch.equal(clip.max_logits()[""], first.maximum(second))


@pytest.mark.gpu
def test_data_parallel_gives_the_maxima_of_the_whole_batch():
    layer, x = Attention(), batch(device="cuda")
    clip = watch(layer, pm.QKClip(layer, math.inf))
    devices = [0, min(1, torch.cuda.device_count() - 1)]
    expected = largest(layer.cuda(), x)
    with pytest.MonkeyPatch.context() as patch:  # replicas on one GPU would share the layout check
        patch.setattr(layer._polarmesh_observer, "check", None)
        nn.DataParallel(layer, devices)(x)
    clip.step()
    torch.testing.assert_close(clip.max_logits()[""], expected, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("kept", ["as parameters", "flat", "in the state", "not"])
def test_master_weights_that_would_undo_the_clipping_are_pointed_out(kept):
    layer = Attention("separate").bfloat16()
    clip = watch(layer, pm.QKClip(layer, 1.0))
    copies = [parameter.detach().float() for parameter in layer.parameters()]
    stepped = {"as parameters": copies, "flat": [torch.cat([c.flatten() for c in copies])]}
    optimizer = torch.optim.SGD(stepped.get(kept, layer.parameters()))
    if kept == "in the state":
        for parameter, master in zip(layer.parameters(), copies, strict=True):
            optimizer.state[parameter]["master_param"] = master
    for step in range(2):
        layer(batch(torch.bfloat16))
        optimizer.step()
        if step or kept == "not":
            clip.step()
        else:
            with pytest.warns(UserWarning, match="fp32 master copies"):
                clip.step()
