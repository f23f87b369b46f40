"""What each rank runs in test_ranks.py: `ranks.py KIND FOLDER`.

The second half of the ranks are on host "b", whose clocks are far from those of host "a".
"""

import contextlib
import os
import sys
import time
import warnings
from pathlib import Path

from monitor import nvml_stand_in

import polarmesh as pm
from polarmesh.launch import detect
from polarmesh.monitor.sampling.coordination import channel

true_time = time.monotonic


def join_a_host():
    launch = detect()
    host = "b" if 2 * launch.rank >= launch.size else "a"
    os.environ["POLARMESH_HOSTNAME"] = host
    if host == "b":
        date = time.time
        time.monotonic, time.time = lambda: true_time() + 1000, lambda: date() - 3600
    return nvml_stand_in.install(nvml_stand_in.gpus(4, host)).cards


def spend(cards, joules):
    for card in cards:
        card.millijoules = (card.millijoules or 0) + 1000 * joules


def sampled_by(sampler):
    return [[device.info.uuid for device in rank.devices] for rank in sampler.recording().ranks]


class Ranks:
    def __init__(self, comm, folder):
        self.comm, self.folder, self.cards = comm, folder, join_a_host()
        self.rank, self.size = comm.rank, comm.size
        self.last = self.rank == self.size - 1
        spend(self.cards, 1)

    def every_device_counts_once(self, mode):
        with pm.Sampler(self.comm, mode, interval=60, path=self.folder / mode) as sampler:
            before = true_time()
            sampler.add_event("now")
            sampler.add_value("true time", (before + true_time()) / 2)
            spend(self.cards, 5)
            if self.last:
                time.sleep(0.3)
                sampler.add_event("late")
        summary = sampler.summary()
        assert (summary.ranks, summary.hosts, len(summary.devices)) == (self.size, 2, 10), summary
        assert summary.job.energy_joules == 8 * 5, summary
        sampler.dump_yaml(self.folder / f"{mode}-{self.rank}.yaml")
        sampler.dump_yaml_global(self.folder / f"{mode}.yaml")

    def a_gpu_goes_to_the_lowest_rank_that_sees_it(self):
        os.environ["CUDA_VISIBLE_DEVICES"] = "1" if self.rank == 0 else "1,2"
        with pm.Sampler(self.comm) as sampler:
            pass
        del os.environ["CUDA_VISIBLE_DEVICES"]
        _, one, two, _ = (card.uuid for card in nvml_stand_in.gpus(4))
        assert sampled_by(sampler)[0] == ["cpu", one]
        assert self.size == 2 or sampled_by(sampler)[1] == [two]

    def long_recordings_go_to_rank_0_or_stay_in_their_files(self):
        usual, channel.SHARED_BYTES = channel.SHARED_BYTES, 0
        with pm.Sampler(self.comm) as in_memory, pm.Sampler(self.comm, path=self.folder) as on_disk:
            pass
        channel.SHARED_BYTES = usual
        assert len(sampled_by(in_memory)) == (1 if self.rank else self.size)
        assert bool(self.rank) == any("Only 1 of" in note for note in in_memory.summary().notes)
        assert len(sampled_by(on_disk)) == self.size

    def one_ranks_bad_arguments_are_an_error_on_all(self):
        for odd, kind, words in (
            (
                {"path": Path(__file__)},
                OSError if self.last else pm.PolarmeshError,
                "cannot record",
            ),
            ({"mode": "per_rank"}, ValueError, "different modes"),
        ):
            message = ""
            try:
                pm.Sampler(self.comm, **(odd if self.last else {})).start()
            except kind as error:
                message = str(error)
            assert words in message

    def a_rank_that_raises_holds_up_nobody(self, culprit):
        folder = self.folder / f"raised-{culprit}"
        with (
            warnings.catch_warnings(record=True, action="always") as caught,
            contextlib.suppress(KeyError),
            pm.Sampler(self.comm, path=folder) as sampler,
        ):
            if self.rank == culprit:
                raise KeyError
        self.comm.barrier()  # the job's own communicator is none the worse
        lost = [each for each in caught if "lost the other ranks" in str(each.message)]
        assert len(lost) == (self.rank != culprit), caught
        assert sampler.summary().complete

    def on_nccl_the_ranks_meet_on_the_jobs_own_communicator(self):
        class AsNccl:
            backend, split = "nccl", None

            def __getattr__(_, name):
                return getattr(self.comm, name)

        with pm.Sampler(AsNccl()) as sampler:
            pass
        assert len(sampler.summary().devices) == 10

    def a_rank_that_exits_without_stopping_holds_up_nobody(self):
        sampler = pm.Sampler(self.comm, path=self.folder / "exited")
        sampler.start()
        if not self.last:
            sampler.stop()


def main(kind, folder):
    if kind == "mpi4py":
        from mpi4py import MPI

        comm = MPI.COMM_WORLD
    else:
        comm = pm.init(kind, timeout=120)
    ranks = Ranks(comm, Path(folder))
    for mode in ("whole_node", "per_rank"):
        ranks.every_device_counts_once(mode)
    ranks.a_gpu_goes_to_the_lowest_rank_that_sees_it()
    ranks.long_recordings_go_to_rank_0_or_stay_in_their_files()
    ranks.one_ranks_bad_arguments_are_an_error_on_all()
    # Over Gloo, leaving takes a rank some seconds, and rank 0 has no special part.
    for culprit in (0, 1) if kind == "mpi4py" else (1,):
        ranks.a_rank_that_raises_holds_up_nobody(culprit)
    if kind == "gloo":
        ranks.on_nccl_the_ranks_meet_on_the_jobs_own_communicator()
    ranks.a_rank_that_exits_without_stopping_holds_up_nobody()
    print("finished", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
