"""The CUDA driver, which comes with the operating system and never with a wheel."""

import ctypes
import sys
from dataclasses import dataclass

from polarmesh.native import linker
from polarmesh.native.failures import Failure, LibraryError

SONAME = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
INSTALL = "install NVIDIA's driver, or start the container with its GPUs (docker run --gpus all)"

NO_DEVICE = 100
_STUB_LIBRARY = 34


@dataclass(frozen=True)
class Driver:
    """NVIDIA's driver library, once it has been opened."""

    cdll: ctypes.CDLL
    path: str
    cuda_version: tuple[int, int]  # the newest CUDA that it runs

    def start(self) -> tuple[int, str]:
        """Initialise CUDA in this process; return the driver's status and the status's name."""
        status = int(self.cdll.cuInit(0))
        name = ctypes.c_char_p()
        self.cdll.cuGetErrorName(status, ctypes.byref(name))
        return status, name.value.decode() if name.value else f"error {status}"


def load() -> Driver:
    """Open the driver without initialising CUDA, so that the process may still fork."""
    try:
        cdll = ctypes.CDLL(SONAME)
    except OSError as error:
        if sys.platform != "linux" or linker.is_absent(SONAME, error):
            raise LibraryError(Failure.NO_DRIVER, "there is no NVIDIA driver", INSTALL) from None
        reason = f"the NVIDIA driver cannot be loaded: {error}"
        raise LibraryError(Failure.UNLOADABLE, reason, "reinstall NVIDIA's driver") from None

    path = str(linker.path_of(cdll)) if sys.platform == "linux" else SONAME
    code = ctypes.c_int()
    query = getattr(cdll, "cuDriverGetVersion", None)
    if query is None or query(ctypes.byref(code)) == _STUB_LIBRARY:
        raise LibraryError(
            Failure.UNLOADABLE,
            f"{path} is a stub for linking against, not the NVIDIA driver",
            "take its folder out of LD_LIBRARY_PATH",
        )
    return Driver(cdll, path, (code.value // 1000, code.value % 1000 // 10))
