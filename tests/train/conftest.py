import json
import os
import sys
from dataclasses import dataclass

import pytest

from polarmesh.cli import main


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str

    @property
    def summary(self):
        assert self.status == 0, self.stderr
        return json.loads(self.stdout)

    def check_refused(self, *phrases):
        errors = [line for line in self.stderr.splitlines() if not line.startswith("step ")]
        assert (self.status, self.stdout, len(errors)) == (1, "", 1), self.stderr
        for phrase in ("polarmesh: error: ", *phrases):
            assert phrase in errors[0]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory, which holds `text.txt`."""
    lines = (f"{n} squared is {n * n}, and café no. {n % 7} is open.\n" for n in range(150))
    (tmp_path / "text.txt").write_bytes("".join(lines).encode())
    # Child processes must still find the package if it is on a relative PYTHONPATH.
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(os.path.abspath, paths)))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def train(folder, monkeypatch, capsys):
    """Runs `polarmesh train` in this process, on the CPU unless told otherwise."""

    def run(options, *more):
        defaults = ["--device", "cpu", "--backend", "gloo"]
        monkeypatch.setattr(sys, "argv", ["polarmesh", "train", *defaults, *options.split(), *more])
        with pytest.raises(SystemExit) as exit_:
            main()
        return Outcome(exit_.value.code or 0, *capsys.readouterr())

    return run
