"""One rank of the cases of DeepSpeed and FSDP1.

flat_job.py FOLDER [interpreter]
"""

import datetime
import gc
import importlib
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import interpreter
import multirank
import probes
import rank_cases
import torch
import torch.distributed as dist

from polarmesh.ortho.planning import precision


def main():
    os.environ["LOCAL_RANK"] = "0"  # The ranks share one GPU.
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # DeepSpeed would import the compiler for its own Muon.
    if probes.DEVICE.type == "cuda":
        torch.cuda.set_device(probes.DEVICE)
    if "interpreter" in sys.argv:
        interpreter.start()
        probes.RUN.backend, probes.RUN.tolerance = "triton", 1.5e-2
    precision.cpu_has_fast_bf16 = lambda: False  # the same on every processor
    dist.init_process_group(multirank.backend(), timeout=datetime.timedelta(seconds=60))

    import deepspeed
    import fsdp_cases
    import zero_cases

    # On a CPU it would compile collectives of its own, which takes a minute. Gloo's serve.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    deepspeed.init_distributed(multirank.backend())
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch emulates it on any CPU.
    cases = fsdp_cases.CASES | zero_cases.CASES
    if re.search(os.environ.get("POLARMESH_TEST_CASES", ""), "Trainer"):  # It is slow to import.
        cases |= importlib.import_module("trainer_cases").CASES
    gc.freeze()  # DeepSpeed collects often, and each time would walk all that was imported.
    world = SimpleNamespace(rank=dist.get_rank(), folder=Path(sys.argv[1]))
    rank_cases.run_all(cases, world, dist.barrier)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
