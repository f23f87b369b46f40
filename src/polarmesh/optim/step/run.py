"""The whole step, as one function."""

from collections.abc import Sequence

import torch
from torch import Tensor

from polarmesh._compat import foreach_mul_, profiler_range
from polarmesh.comm.control import receipt
from polarmesh.kernels.runtime.graphs import is_capturing, on_device
from polarmesh.optim.offload.staging import streamed
from polarmesh.optim.step import phases
from polarmesh.optim.step.inputs import StepInputs
from polarmesh.optim.step.interrupts import deferred_ctrl_c
from polarmesh.optim.step.prepare import prepare
from polarmesh.optim.step.runtime import Runtime
from polarmesh.optim.step.stats import GradientNorm
from polarmesh.optim.tensors.dtensors import local


def run_step(inputs: StepInputs, runtime: Runtime) -> None:
    """Step every parameter that has a gradient. On a GPU, the host waits only to offload."""
    cache, peers = runtime.cache, runtime.peers
    capturing = any(map(is_capturing, cache.layouts))
    if not capturing:
        peers.settle(once=True)
    steady = cache.begin_step(inputs, capturing)

    # The usual step on one GPU is one upload and one CUDA graph, which holds all the phases below.
    if steady and (only := cache.one_graph(steady)):
        with on_device(only.bucket.device):
            phases.replay(only)
        if runtime.norm is not None:
            runtime.norm = runtime.norm._replace(scale=_loss_scale(inputs))
        _finish(inputs, steady.stepped)
        cache.keep(inputs, [steady.kept.loaded], steady)
        return

    # 1. Agree with the other ranks, plan if need be, and point the executors at the tensors.
    with profiler_range("Muon.prepare"):
        prepared = prepare(inputs, runtime, steady)
    steps, options = prepared.steps, prepared.options

    # 2. Clipping needs the norm of all gradients before any bucket is updated.
    runtime.norm, is_measured = None, False
    if options.wants_norms:
        sums = [step.bucket.plan.sums for step in steps]
        if options.max_grad_norm is not None and options.offload:
            sums = [phases.measure_at_rest(prepared.loaded, sums[0].device)]
        elif is_measured := options.max_grad_norm is not None:
            for step in steps:
                with on_device(step.bucket.device):
                    phases.measure(step)
        runtime.norm = GradientNorm(sums, _loss_scale(inputs), steps[0].bucket.device)
        if options.max_grad_norm is not None:
            steps = phases.clip(steps, runtime.norm, options.max_grad_norm)

    layouts = [loaded.layout for loaded in prepared.loaded]
    has_begun = False
    with deferred_ctrl_c(may_wait=any(layout.needs_collectives for layout in layouts)):
        try:
            # 3. Step one bucket after another. A row with an inf or a NaN is found by measuring,
            # and so is skipped before any of its state has changed.
            with streamed(steps, [d.staging for d in prepared.loaded if d.staging]) as in_turn:
                for step in in_turn:
                    with on_device(step.bucket.device):
                        if not is_measured or step.bucket.plan.measures_twice:
                            phases.measure(step)
                        has_begun = True
                        phases.decide(step)
                        phases.exchange(step)
                        phases.update(step)

            # 4. Add up the statistics, and with `shard_state`, pass the new weights on.
            with profiler_range("Muon.finish"):
                if options.track_stats:
                    runtime.stats = phases.add_up_stats(steps)
                for loaded in prepared.loaded:
                    peers.send_weights(loaded.broadcasts, on_failure=runtime.note_cut_short)
                if inputs.weights_order is None:
                    peers.wait_for_weights()
                _finish(inputs, prepared.stepped)
        except BaseException as error:
            if has_begun:
                runtime.note_cut_short(error)
            raise

    runtime.receipts = [receipt(comm) for layout in layouts for comm in layout.comms]
    if not prepared.in_users_graph:
        peers.note_versions()
        cache.keep(inputs, prepared.loaded, steady)


def _loss_scale(inputs: StepInputs) -> Tensor | None:
    """A copy, since GradScaler changes its own tensor in place."""
    return None if inputs.scaling.scale is None else inputs.scaling.scale.clone()


def _finish(inputs: StepInputs, stepped: Sequence[Tensor]) -> None:
    # The kernels write behind autograd's back, and autograd must still notice stale saved weights.
    torch.autograd.graph.increment_version(stepped)
    if (scale := inputs.scaling.scale) is None:
        return
    # GradScaler leaves the gradients unscaled for any other optimizer.
    gradients = [local(p.grad) for g in inputs.groups for p in g["params"] if p.grad is not None]
    for device in {gradient.device for gradient in gradients}:
        here = [gradient for gradient in gradients if gradient.device == device]
        foreach_mul_(here, scale.to(device).reshape(()).reciprocal())
