"""Prints, as a Markdown table, what the planner makes of large models under FSDP2."""

from polarmesh.bench.muon.cluster import MODELS, model_step

print(
    "| Model | Ranks | Busiest rank's TFLOP | Over the mean | Its GB sent | Over the mean |", end=""
)
print(" Buffers, MiB | Rounds | Planning, s |\n" + "|---" * 9 + "|")
for model in MODELS:
    for ranks in 8, 64, 1024:
        step = model_step(model, ranks)
        print(
            f"| {model} | {ranks:,} | {step.busiest_flops / 1e12:,.1f} "
            f"| {step.busiest_flops / step.mean_flops:.3f} | {step.busiest_bytes / 1e9:.2f} "
            f"| {step.busiest_bytes / step.mean_bytes:.3f} | {step.buffer_bytes / 2**20:,.0f} "
            f"| {step.rounds} | {step.planning_seconds:.2f} |"
        )
