"""Questions for Linux's dynamic linker."""

import ctypes
import os
from pathlib import Path

_RTLD_DI_LINKMAP = 2


class _LinkMap(ctypes.Structure):
    _fields_ = (("address", ctypes.c_void_p), ("name", ctypes.c_char_p))


class _SymbolInfo(ctypes.Structure):
    _fields_ = (("file", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3))


def already_loaded(name: str) -> ctypes.CDLL | None:
    """The library with this soname or path, if the process has loaded it."""
    try:
        return ctypes.CDLL(name, mode=os.RTLD_NOLOAD)
    except OSError:
        return None


def path_of(cdll: ctypes.CDLL) -> Path:
    """The file that an open library came from."""
    link_map = ctypes.POINTER(_LinkMap)()
    handle = ctypes.c_void_p(cdll._handle)
    if ctypes.CDLL(None).dlinfo(handle, _RTLD_DI_LINKMAP, ctypes.byref(link_map)):
        return Path(cdll._name)
    return _tidy(link_map.contents.name)


def file_defining(symbol: str, user: str) -> Path | None:
    """The file from which the loaded library at `user` gets `symbol`. Works on macOS too."""
    function = getattr(ctypes.CDLL(user), symbol, None) if os.name == "posix" else None
    info = _SymbolInfo()
    if function is None or not ctypes.CDLL(None).dladdr(function, ctypes.byref(info)):
        return None
    return _tidy(info.file)


def is_global(symbol: str) -> bool:
    """Whether a library opened now would be bound to an existing definition of `symbol`."""
    return hasattr(ctypes.CDLL(None), symbol)


def is_absent(soname: str, error: OSError) -> bool:
    """Whether `error`, from opening `soname`, means that no such file was found."""
    return str(error).startswith(f"{soname}: cannot open shared object file")


def _tidy(name: bytes) -> Path:
    # An RPATH leaves ".." in the name, and a symbolic link may come before it.
    path = Path(os.fsdecode(name))
    return Path(os.path.realpath(path.parent), path.name)
