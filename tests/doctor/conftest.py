import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import polarmesh


@dataclass
class Run:
    status: int
    stdout: str
    stderr: str

    @property
    def report(self):
        return json.loads(self.stdout)

    def __getitem__(self, check):
        return self.report["checks"][check]


class Install:
    """A folder at the front of the Python path, in which a test breaks things."""

    def __init__(self, root):
        self.root = root
        self.root.mkdir()

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def compile(self, name, source):
        if sys.platform != "linux" or shutil.which("cc") is None:
            pytest.skip("needs Linux and a C compiler")
        path = self.root / name
        command = ["cc", "-shared", "-fPIC", "-w", "-o", path, "-x", "c", "-"]
        subprocess.run(command, input=source, text=True, check=True, timeout=120)
        return path

    def without_torch(self):
        """For tests that are about something else: importing torch is most of a run's time."""
        self.write("torch/__init__.py", "raise ImportError('left out')")

    @property
    def python_path(self):
        paths = [self.root, Path(polarmesh.__file__).parents[1], os.environ.get("PYTHONPATH")]
        return os.pathsep.join(str(path) for path in paths if path)

    def doctor(self, *arguments, env=(), text=False):
        environment = os.environ | {"PYTHONPATH": self.python_path, "OMP_NUM_THREADS": "1"}
        environment |= {name: str(value) for name, value in dict(env).items()}
        command = [sys.executable, "-m", "polarmesh", "doctor", *arguments]
        done = subprocess.run(
            command if text else [*command, "--json"],
            env=environment,
            capture_output=True,
            text=True,
            timeout=400,
        )
        assert "Traceback" not in done.stderr, done.stderr
        return Run(done.returncode, done.stdout, done.stderr)


@pytest.fixture
def install(tmp_path):
    return Install(tmp_path / "site")


@pytest.fixture(scope="session")
def healthy(tmp_path_factory):
    """One run on the environment as it is."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return Install(tmp_path_factory.mktemp("healthy") / "site").doctor(env={"PATH": path})
