"""Read a shared library without running it.

A library can never be unloaded, and opening one that is cut short kills the process. So a file is
read first, and opened only if it will do.
"""

import os
import platform
from dataclasses import dataclass
from pathlib import Path

from polarmesh.native.failures import Failure, RejectedFileError

_MACHINES = {"x86_64": "EM_X86_64", "aarch64": "EM_AARCH64", "ppc64le": "EM_PPC64"}


@dataclass(frozen=True)
class Linkage:
    """A library's links to others."""

    needed: tuple[str, ...]
    exported: frozenset[str]
    imported: frozenset[str]


def read(path: Path) -> Linkage | None:
    """The linkage of `path`, or None if unknown. Rejects a file that cannot be loaded."""
    try:
        from elftools.elf.dynamic import DynamicSection
        from elftools.elf.elffile import ELFFile
        from elftools.elf.sections import SymbolTableSection
    except ImportError:  # installed with --no-deps: the dynamic linker has the only say
        return None

    needed: list[str] = []
    exported: set[str] = set()
    imported: set[str] = set()
    try:
        with path.open("rb") as stream:
            elf = ELFFile(stream)
            size = os.fstat(stream.fileno()).st_size
            # The table of sections comes last in the file.
            if elf["e_shoff"] + elf["e_shnum"] * elf["e_shentsize"] > size:
                raise _unloadable(f"the file is cut short, at {size} bytes")
            if elf["e_machine"] != _MACHINES.get(platform.machine(), elf["e_machine"]):
                raise _unloadable(f"it is built for another processor ({elf.get_machine_arch()})")
            for section in elf.iter_sections():
                if isinstance(section, DynamicSection):
                    tags = section.iter_tags("DT_NEEDED")
                    needed += [tag.needed for tag in tags]  # type: ignore[attr-defined]
                elif isinstance(section, SymbolTableSection) and section.name == ".dynsym":
                    for symbol in section.iter_symbols():
                        if symbol["st_shndx"] != "SHN_UNDEF":
                            exported.add(symbol.name)
                        elif symbol["st_info"]["bind"] != "STB_WEAK":
                            imported.add(symbol.name)
    except RejectedFileError:
        raise
    except OSError as error:
        raise _unloadable(f"it cannot be read ({error.strerror or error})") from error
    except Exception as error:  # a parser fed a damaged file raises anything
        raise _unloadable(f"it is damaged, or not a shared library ({error})") from error
    if not exported:  # stripped of its table of sections, which the dynamic linker does not need
        return None
    return Linkage(tuple(needed), frozenset(exported), frozenset(imported))


def _unloadable(why: str) -> RejectedFileError:
    return RejectedFileError(Failure.UNLOADABLE, why)
