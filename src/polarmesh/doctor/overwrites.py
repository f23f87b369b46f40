"""NVIDIA wheels that installed different libraries at one path.

NCCL, cuDNN and others use the same path for CUDA 12 and 13. pip lets the later wheel overwrite
the earlier, lists both as installed, and deletes the file when either is uninstalled.
"""

import base64
import csv
import hashlib
import re
from collections import defaultdict
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from polarmesh.doctor.findings import CheckContext, Finding, Status
from polarmesh.native import fixes, wheels


@dataclass(frozen=True)
class _Record:
    """One wheel's record of one library."""

    package: str
    version: str
    digest: str
    size: str

    def __str__(self) -> str:
        return f"{self.package} {self.version}"

    @property
    def requirement(self) -> str:
        return self.package + (wheels.torch_pin(self.package) or f"=={self.version}")


def check_wheels(context: CheckContext) -> Finding:
    packages: set[str] = set()
    problems: dict[str, Finding] = {}  # by fix: a wheel with ten libraries is one problem
    for root in wheels.roots():
        for path, records in _records(root).items():
            packages.update(map(str, records))
            if problem := _problem(root, path, records):
                problems.setdefault(problem.fix or "", problem)
    if not packages:
        return Finding(Status.UNAVAILABLE, "none installed")
    if not problems:
        return Finding(Status.OK, f"{len(packages)} installed; none has overwritten another")
    broken = any(problem.status is Status.BROKEN for problem in problems.values())
    detail = "\n".join(problem.detail for problem in problems.values())
    return Finding(Status.BROKEN if broken else Status.WARNING, detail, fix="\n".join(problems))


def remedy() -> str:
    return "a wheel's records cannot be read: make the environment anew"


def _records(root: Path) -> dict[Path, list[_Record]]:
    records = defaultdict(list)
    for folder in sorted(root.glob("nvidia_*.dist-info")):
        name, _, version = folder.stem.partition("-")
        # Not Distribution.files, which hides those that are missing.
        record = metadata.PathDistribution(folder).read_text("RECORD") or ""
        for row in csv.reader(record.splitlines()):
            if len(row) == 3 and re.fullmatch(r"nvidia/.*\.so[.\d]*", row[0]):
                records[root / row[0]].append(_Record(name.replace("_", "-"), version, *row[1:]))
    return records


def _problem(root: Path, path: Path, records: list[_Record]) -> Finding | None:
    if not path.exists():
        status = Status.BROKEN
        detail = f"{path} of {records[0]} is gone, as when a wheel that shared it is uninstalled"
    elif len({entry.digest for entry in records}) > 1:
        status = Status.WARNING
        owner = _owner(path, records)
        others = " and ".join(str(entry) for entry in records if entry != owner)
        detail = f"{owner or 'Something else'} has overwritten {others} at {path}"
    else:
        return None

    keep = _wanted(records)
    if not fixes.pip_manages(root):
        return Finding(status, detail, fix=fixes.rebuild(root, keep.requirement))
    surplus = [entry.package for entry in records if entry.package != keep.package]
    commands = [fixes.uninstall(*surplus)] if surplus else []
    return Finding(status, detail, fix=" && ".join([*commands, fixes.reinstall(keep.requirement)]))


def _owner(path: Path, records: list[_Record]) -> _Record | None:
    """The wheel whose file is on disk. Sizes nearly always tell, and spare reading it."""
    same_size = [entry for entry in records if entry.size == str(path.stat().st_size)]
    if len(same_size) > 1:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").digest()
        recorded = "sha256=" + base64.urlsafe_b64encode(digest).decode().rstrip("=")
        same_size = [entry for entry in same_size if entry.digest == recorded]
    return same_size[0] if same_size else None


def _wanted(records: list[_Record]) -> _Record:
    """The wheel for torch's CUDA, or else for the newest."""
    suffix = f"-cu{wheels.torch_cuda_major()}"
    return max(records, key=lambda entry: (entry.package.endswith(suffix), entry.package))
