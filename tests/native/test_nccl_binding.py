"""The NCCL binding against the library and header of the real wheel. Needs no GPU."""

import ctypes
import importlib.util
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from polarmesh.errors import CommunicationError
from polarmesh.native import nccl
from polarmesh.native.libraries import NCCL

C_TYPES = {
    "int": ctypes.c_int,
    "unsigned int": ctypes.c_uint,
    "size_t": ctypes.c_size_t,
    "const char*": ctypes.c_char_p,
    "ncclUniqueId": nccl.UniqueId,
    "int*": ctypes.POINTER(ctypes.c_int),
    "ncclResult_t*": ctypes.POINTER(ctypes.c_int),
    "ncclComm_t*": ctypes.POINTER(ctypes.c_void_p),
    "ncclUniqueId*": ctypes.POINTER(nccl.UniqueId),
    "ncclConfig_t*": ctypes.POINTER(nccl.Config),
    **dict.fromkeys(["ncclResult_t", "ncclDataType_t", "ncclRedOp_t"], ctypes.c_int),
    **dict.fromkeys(["void*", "const void*", "ncclComm_t", "cudaStream_t"], ctypes.c_void_p),
}


@pytest.fixture(scope="module")
def wheel():
    nvidia = importlib.util.find_spec("nvidia")
    for folder in nvidia.submodule_search_locations if nvidia else ():
        if Path(folder, "nccl/include/nccl.h").exists():
            return Path(folder, "nccl")
    pytest.skip("needs NCCL's wheel")


@pytest.fixture(scope="module")
def header(wheel):
    text = (wheel / "include/nccl.h").read_text()
    return re.sub(r"/\*.*?\*/|//[^\n]*", "", text, flags=re.DOTALL)


@pytest.fixture
def library(wheel, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    return nccl.Nccl(ctypes.CDLL(str(wheel / "lib/libnccl.so.2")))


def c_type(declaration):
    """The type in "const void* sendbuff"."""
    words = re.sub(r"\w+$", "", declaration.strip())
    return C_TYPES[re.sub(r"\s*\*\s*", "*", " ".join(words.split()))]


def macro(header, name):
    return re.search(rf"#define {name} (\S+)", header)[1]


@pytest.mark.parametrize("name", nccl.PROTOTYPES)
def test_prototype(header, name):
    result, parameters = re.search(rf"^([\w* ]+\s{name})\((.*?)\);", header, re.M | re.S).groups()
    declared = [result, *filter(str.strip, parameters.split(","))]
    assert tuple(map(c_type, declared)) == nccl.PROTOTYPES[name]


def test_the_loader_demands_what_the_binding_needs():
    assert set(nccl.PROTOTYPES) - set(NCCL.symbols) == {"ncclAlltoAll"}


@pytest.mark.parametrize("enum", [nccl.Result, nccl.DataType, nccl.ReduceOp])
def test_enum(header, enum):
    values = {name.upper(): int(n) for name, n in re.findall(r"nccl(\w+)\s*=\s*(\d+)", header)}
    assert {m.name: values[m.name.replace("_", "")] for m in enum} == {m.name: m for m in enum}


def test_constants(header):
    assert ctypes.sizeof(nccl.UniqueId) == int(macro(header, "NCCL_UNIQUE_ID_BYTES"))
    assert int(macro(header, "NCCL_SPLIT_NOCOLOR")) == nccl.SPLIT_NO_COLOR
    assert macro(header, "NCCL_CONFIG_UNDEF_INT") == "INT_MIN"
    assert hex(nccl.CONFIG_MAGIC) in header


def test_config_is_laid_out_and_filled_as_the_compiler_does_it(wheel, tmp_path):
    compiler = shutil.which("cc") or pytest.skip("needs a C compiler")
    # nccl.h wants CUDA's headers, but only these types from them.
    types = "#include <stddef.h>\ntypedef void *cudaStream_t, *cudaEvent_t;\n"
    (tmp_path / "cuda_runtime.h").write_text(types)
    (tmp_path / "cuda_fp16.h").touch()
    names = [name for name, _ in nccl.Config._fields_]
    prints = "".join(
        f'printf("%zu %zu %lld\\n", offsetof(ncclConfig_t, {name}), sizeof c.{name}, '
        f"(long long)c.{name});"
        for name in names
    )
    (tmp_path / "layout.c").write_text(
        "#include <stdio.h>\n#include <nccl.h>\n"
        f"int main(void) {{ ncclConfig_t c = NCCL_CONFIG_INITIALIZER; {prints} }}\n"
    )
    build = [compiler, "-I.", f"-I{wheel}/include", "layout.c", "-o", "layout"]
    subprocess.run(build, cwd=tmp_path, check=True)
    lines = subprocess.check_output([tmp_path / "layout"], text=True).splitlines()
    ours = nccl.default_config()
    for name, line in zip(names, lines, strict=True):
        offset, size, value = map(int, line.split())
        field = getattr(nccl.Config, name)
        assert (field.offset, field.size) == (offset, size), name
        if name in ("size", "version"):  # ours is an earlier release's prefix of the struct
            assert getattr(ours, name) <= value
        else:
            assert (getattr(ours, name) or 0) == value, name


def test_config_stops_short_of_the_next_field(header):
    """NCCL copies `size` bytes, so padding at the end must not land on a later field."""
    body = re.search(r"typedef struct ncclConfig_v\d+ \{(.*?)\}", header, re.S)[1]
    declared = [(re.search(r"\w+$", d)[0], c_type(d)) for d in body.split(";") if d.strip()]
    whole = type("Whole", (ctypes.Structure,), {"_fields_": declared})
    following = getattr(whole, declared[len(nccl.Config._fields_)][0])
    assert nccl.default_config().size <= following.offset


def test_the_library_has_every_symbol_and_its_headers_version(library, header):
    assert library.ncclAlltoAll is not None
    assert library.ncclGetVersion(ctypes.byref(code := ctypes.c_int())) == 0
    assert code.value == int(macro(header, "NCCL_VERSION_CODE"))


def test_unique_ids_keep_their_nuls(library):
    first, second = library.unique_id(), library.unique_id()
    assert first != second
    assert len(first) == 128
    assert b"\0" in first.rstrip(b"\0")


def test_a_null_communicator_is_refused(library):
    """After an abort, a call that was already on its way passes NULL."""
    null = ctypes.c_void_p()
    assert library.state(null) == nccl.Result.INVALID_ARGUMENT
    result = library.ncclAllReduce(0, 0, 1, nccl.DataType.FLOAT32, nccl.ReduceOp.SUM, null, 0)
    with pytest.raises(CommunicationError, match=r"invalid argument.*comm argument is NULL"):
        library.check(result)
    assert (library.ncclGroupStart(), library.ncclGroupEnd()) == (0, 0)
