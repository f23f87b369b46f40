import os
import shlex
import shutil

import pytest

# The first lines that each really prints for --version.
BANNERS = {
    "MPICH": "HYDRA build details:\n    Version:                                 5.0.2",
    "Open MPI": "mpiexec (Open MPI) 5.0.11",
}


@pytest.fixture(autouse=True)
def _needs_mpi4py(install):
    pytest.importorskip("mpi4py")
    install.without_torch()


def with_mpiexec(install, script):
    program = install.write("bin/mpiexec", f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    return {"PATH": f"{program.parent}{os.pathsep}{os.environ['PATH']}"}


def other_family(healthy):
    return "Open MPI" if healthy["mpi"]["version"].startswith("MPICH") else "MPICH"


def test_mpiexec_of_another_mpi(install, healthy):
    other = other_family(healthy)

    found = install.doctor(env=with_mpiexec(install, f"echo '{BANNERS[other]}'"))["mpiexec"]

    assert found["status"] == "warning"
    assert f"it is {other}'s, but mpi4py loads {healthy['mpi']['version']}" in found["detail"]
    folder = shlex.split(found["fix"])[1].removeprefix("PATH=").removesuffix(":$PATH")
    assert os.path.samefile(shutil.which("mpiexec", path=folder), healthy["mpiexec"]["path"])


def test_job_started_by_another_mpis_mpiexec(install, healthy):
    other = other_family(healthy)
    prefix = "PMI" if other == "MPICH" else "OMPI_COMM_WORLD"

    found = install.doctor(env={f"{prefix}_RANK": "0", f"{prefix}_SIZE": "2"})["mpiexec"]

    assert found["status"] == "warning"
    assert f"{other}'s mpiexec started this job" in found["detail"]


@pytest.mark.parametrize("script", ["exit 127", "exec sleep 900"])
def test_mpiexec_that_does_not_run(install, script):
    found = install.doctor("--timeout", "6", env=with_mpiexec(install, script))["mpiexec"]
    assert found["status"] == "warning"
    assert "does not run" in found["detail"]


def test_mpi4py_without_a_library_is_no_fault(install):
    found = install.doctor(env={"MPI4PY_LIBMPI": install.root})["mpi"]
    if found["version"]:
        pytest.skip("this mpi4py is linked to one MPI")
    assert found["status"] == "unavailable"
    assert "mpich" in found["fix"]
    assert str(install.root) in found["tried"][0]


def test_mpi_that_kills_the_process(install):
    source = "#include <unistd.h>\n__attribute__((constructor)) void start() { _exit(15); }"
    run = install.doctor(env={"MPI4PY_LIBMPI": install.compile("libmpi.so", source)})
    if run["mpi"]["version"]:
        pytest.skip("this mpi4py is linked to one MPI")
    assert run["mpi"]["failure"] == "crashed"
    assert "status 15" in run["mpi"]["detail"]
    assert run["mpi"]["fix"].startswith("unset MPI4PY_LIBMPI")
