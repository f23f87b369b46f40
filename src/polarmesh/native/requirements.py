"""What a library must meet. Each check passes or raises RejectedFileError."""

import ctypes
import re
from collections.abc import Callable, Sequence

from polarmesh.native import driver
from polarmesh.native.dependencies import Dependency
from polarmesh.native.failures import Failure, LibraryError, RejectedFileError
from polarmesh.native.libraries import NCCL_RELEASE_WITH, LibrarySpec, Version, dotted


def check_version(spec: LibrarySpec, version: Version) -> None:
    if version and version < spec.oldest:
        why = f"it is {dotted(version)}, and polarmesh needs {dotted(spec.oldest)} or later"
        raise RejectedFileError(Failure.TOO_OLD, why)


def check_symbols(spec: LibrarySpec, has: Callable[[str], bool]) -> None:
    missing = [symbol for symbol in spec.symbols if not has(symbol)]
    if len(missing) == len(spec.symbols):
        raise RejectedFileError(Failure.UNLOADABLE, f"it is some other library, not {spec.name}")
    if missing:
        why = f"it lacks {', '.join(missing)}, which {spec.name} {dotted(spec.oldest)} has"
        raise RejectedFileError(Failure.TOO_OLD, why)


def check_cuda_major(built_for: int | None, wanted: int | None) -> None:
    if built_for and wanted and built_for != wanted:
        why = f"it is built for CUDA {built_for}, and torch for CUDA {wanted}"
        raise RejectedFileError(Failure.WRONG_CUDA_MAJOR, why)


def can_run(built_for: int | None, torch_major: int | None) -> bool:
    """Whether a library with a CUDA runtime of its own can run wherever torch does."""
    if built_for is None or torch_major is None or built_for <= torch_major:
        return True
    try:
        return built_for <= driver.load().cuda_version[0]
    except LibraryError:
        return False


def check_driver() -> None:
    try:
        driver.load()
    except LibraryError as error:
        raise RejectedFileError(error.failure, error.reason, error.fix) from error


def check_nccl_serves(users: Sequence[Dependency], nccl: ctypes.CDLL, version: Version) -> None:
    """The NCCL in use must have every function of NCCL's that `users` import."""
    missing = {
        symbol: user.path.name
        for user in reversed(users)
        for symbol in sorted(user.linkage.imported if user.linkage else ())
        if re.match(r"nccl[A-Z]", symbol) and not hasattr(nccl, symbol)
    }
    if missing:
        symbol = max(sorted(missing), key=lambda name: NCCL_RELEASE_WITH.get(name, ()))
        raise _needs_newer_nccl(missing[symbol], symbol, f"the NCCL in use, {dotted(version)},")


def explain(error: Exception) -> RejectedFileError:
    """Turn the dynamic linker's complaint into a rejection."""
    text = str(error)
    if match := re.search(r"([^\s/]+): undefined symbol: (nccl[A-Z]\w*)", text):
        return _needs_newer_nccl(match[1], match[2], "the NCCL in use")
    if match := re.search(r"(\S+): cannot open shared object file", text):
        if match[1] == driver.SONAME:
            return RejectedFileError(Failure.NO_DRIVER, "there is no NVIDIA driver", driver.INSTALL)
        return RejectedFileError(Failure.UNLOADABLE, f"it needs {match[1]}, which is not installed")
    return RejectedFileError(Failure.UNLOADABLE, text)


def _needs_newer_nccl(user: str, symbol: str, nccl: str) -> RejectedFileError:
    why = f"{user} calls {symbol}, which {nccl} lacks"
    if release := NCCL_RELEASE_WITH.get(symbol):
        why += f" and NCCL {dotted(release)} has"
    return RejectedFileError(Failure.NEEDS_NEWER_NCCL, why)
