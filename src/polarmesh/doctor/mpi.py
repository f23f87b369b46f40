"""The MPI library, and whether the mpiexec on PATH belongs to it."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

from polarmesh.doctor import collective
from polarmesh.doctor.findings import CheckContext, Finding, Status, describe
from polarmesh.native import fixes, linker

# An mpiexec starts the libraries of its own family only. MPICH's includes Intel MPI and MVAPICH.
_FAMILIES = {
    "Open MPI": r"Open ?MPI|OpenRTE|PRRTE|Spectrum",
    "MPICH": r"MPICH|HYDRA|Intel(\(R\))? MPI|MVAPICH",
}
_LAUNCHERS = {"openmpi": "Open MPI", "mpich": "MPICH"}


def check_mpi(context: CheckContext) -> Finding:
    if importlib.util.find_spec("mpi4py") is None:
        return Finding(Status.UNAVAILABLE, "mpi4py is not installed", fix=_install())
    try:
        found = _identify()
    except Exception as error:  # RuntimeError without a library, ImportError with the wrong one
        cause, *tried = str(error).splitlines() or [""]
        if cause == "cannot load MPI library" and all(map(_is_absence, tried)):
            detail = "mpi4py finds no MPI library"
            return Finding(Status.UNAVAILABLE, detail, fix=_install(), tried=tuple(tried))
        return Finding(Status.BROKEN, f"mpi4py does not load: {describe(error)}", fix=remedy())
    return collective.try_alone("mpi", found, context, remedy()) if context.torch_works else found


def check_mpiexec(context: CheckContext) -> Finding:
    mpi = context.findings["mpi"]
    matching = _mpiexec_beside(mpi.path)
    # The job's own launcher counts before whichever happens to be on PATH.
    launcher = _LAUNCHERS.get(context.launch.launcher or "")
    if launcher and mpi.version and _family(mpi.version):
        started = f"{launcher}'s mpiexec started this job"
        if _family(mpi.version) == launcher:
            return Finding(Status.OK, f"{started}, and matches the MPI library")
        command = shlex.quote(str(matching)) if matching else _describe_matching(mpi)
        fix = f"start the job with {command}"
        return Finding(Status.WARNING, f"{started}, but mpi4py loads {mpi.version}", fix=fix)

    program = shutil.which("mpiexec") or shutil.which("mpirun")
    if program is None:
        fix = _put_on_path(matching) if matching else ""
        return Finding(Status.UNAVAILABLE, "there is no mpiexec on PATH", fix=fix or None)

    fix = _put_on_path(matching) if matching else f"use {_describe_matching(mpi)}"
    try:
        banner = _banner(program, context.timeout / 2)
    except (OSError, subprocess.SubprocessError) as error:
        return Finding(Status.WARNING, f"it does not run: {error}", None, program, "PATH", fix=fix)
    family = _family(banner)
    number = re.search(r"\d+\.\d+(\.\d+)?", banner)
    version = " ".join(filter(None, [family, number and number[0]])) or None
    found = Finding(Status.OK, "it matches the MPI library", version, program, "PATH")

    if mpi.version is None:
        return replace(found, status=Status.UNAVAILABLE, detail="MPI does not load")
    if family is None or _family(mpi.version) is None:
        return replace(found, detail=f"cannot tell whether it matches {mpi.version}")
    if family != _family(mpi.version):
        detail = (
            f"it is {family}'s, but mpi4py loads {mpi.version}: "
            "each process that it starts would abort, or be rank 0 of 1"
        )
        return replace(found, status=Status.WARNING, detail=detail, fix=fix)
    if family == "Open MPI" and number and _major(number[0]) != _major(mpi.version):
        detail = f"it is from another major release than {mpi.version}, which mpi4py loads"
        return replace(found, status=Status.WARNING, detail=detail, fix=fix)
    return found


def remedy() -> str:
    if os.environ.get("MPI4PY_LIBMPI"):
        return "unset MPI4PY_LIBMPI, or set it to an MPI library that works"
    return f"load your cluster's MPI module, or run: {fixes.reinstall('mpi4py', 'mpich')}"


def _install() -> str:
    return f"{fixes.install('mpi4py>=4', 'mpich')}  # leave out mpich to use a cluster's own MPI"


def _identify() -> Finding:
    """Load MPI without starting it."""
    import mpi4py

    mpi4py.rc.initialize = False
    mpi4py.rc.finalize = True
    from mpi4py import MPI

    vendor, release = MPI.get_vendor()
    path = linker.file_defining("MPI_Init", MPI.__file__)
    version = f"{vendor} {'.'.join(map(str, release))}"
    found_via = f"mpi4py {mpi4py.__version__}"
    return Finding(Status.OK, "it loads", version, str(path) if path else None, found_via)


def _is_absence(attempt: str) -> bool:
    """Whether a line of mpi4py's error says that MPI's own file is missing, on Linux or macOS."""
    return bool(re.search(r"libmpi[^/: ]*: cannot open shared|\(no such file", attempt))


def _banner(program: str, timeout: float) -> str:
    return subprocess.run(
        [program, "--version"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        timeout=timeout,
        check=True,
    ).stdout


def _family(text: str) -> str | None:
    return next((name for name, pattern in _FAMILIES.items() if re.search(pattern, text)), None)


def _major(version: str) -> list[str]:
    return re.findall(r"\d+", version)[:1]


def _mpiexec_beside(library: str | None) -> Path | None:
    """The mpiexec of the library's own prefix; /usr/bin is left out, as several MPIs share it."""
    prefixes = Path(library).parents[1:3] if library else ()
    programs = (prefix / "bin/mpiexec" for prefix in prefixes if str(prefix) not in ("/", "/usr"))
    return next((program for program in programs if os.access(program, os.X_OK)), None)


def _describe_matching(mpi: Finding) -> str:
    return f"the mpiexec that came with {mpi.path or 'your MPI'}"


def _put_on_path(program: Path) -> str:
    return f'export PATH={shlex.quote(str(program.parent))}:"$PATH"'
