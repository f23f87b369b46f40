"""The layout of a recording file: a line that names format and version, then checked frames."""

import struct
import zlib
from pathlib import Path

MAGIC = b"polarmesh-recording "
VERSION = 1
FIRST_LINE = MAGIC + b"%d\n" % VERSION
SUFFIX = ".pmrec"

# A frame holds a JSON list of records, or a layout's number and rows of little-endian doubles.
RECORDS = ord("R")
ROWS = ord("S")

# Kind, length, the CRC-32 of those two, and the payload's. Without a check of its own, a damaged
# length would pass for a file that was cut short.
HEAD = struct.Struct("<BIII")
KIND_AND_LENGTH = struct.Struct("<BI")
LAYOUT_NUMBER = struct.Struct("<I")


def is_recording(path: Path) -> bool:
    """Whether the file starts as a recording does."""
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def frame(kind: int, payload: bytes) -> bytes:
    """Returns the payload with its head in front."""
    head_check = zlib.crc32(KIND_AND_LENGTH.pack(kind, len(payload)))
    return HEAD.pack(kind, len(payload), head_check, zlib.crc32(payload)) + payload
