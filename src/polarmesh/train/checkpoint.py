"""The checkpoint file: written atomically, checked byte for byte, loaded without running code.

It is an ordinary `torch.save` archive, which is a zip file. The archive's comment, its last bytes,
holds the SHA-256 of all that comes before, because torch itself loads flipped bytes silently.
"""

import dataclasses
import hashlib
import io
import os
import pickle
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from polarmesh.train.settings import Settings

FORMAT = "polarmesh.train"
VERSION = 2
PARTIAL_FILES = ".checkpoint-*.partial"

_CHECKSUM_LABEL = b"polarmesh sha256 "
_DIGEST_BYTES = 64


@dataclass(frozen=True)
class Checkpoint:
    settings: Settings
    text_path: str | None
    text_sha256: str
    step: int
    steps: int
    first_loss: float
    final_loss: float
    first_validation_loss: float
    model: dict[str, Any]
    optimizer: dict[str, Any]


def save(checkpoint: Checkpoint, path: Path) -> None:
    """Replace `path` in one step: a crash leaves the old file or the new one, whole."""
    contents = {"format": FORMAT, "version": VERSION, **vars(checkpoint)}
    contents["settings"] = dataclasses.asdict(checkpoint.settings)
    partial = path.with_name(PARTIAL_FILES.replace("*", secrets.token_hex(8)))
    try:
        with partial.open("xb") as file:
            file.write(with_checksum(contents))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(
            f"cannot write {path} ({error.strerror}); free some space or choose another --out"
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def with_checksum(contents: dict[str, Any]) -> memoryview:
    """The bytes of `torch.save(contents)`, with their digest as the zip comment."""
    archive = io.BytesIO()
    torch.save(contents, archive)
    archive.seek(-2, os.SEEK_END)  # a zip file ends with the length of its comment
    archive.write((len(_CHECKSUM_LABEL) + _DIGEST_BYTES).to_bytes(2, "little") + _CHECKSUM_LABEL)
    digest = hashlib.sha256(archive.getbuffer()).hexdigest()
    archive.write(digest.encode())
    return archive.getbuffer()


def load(path: Path) -> tuple[Checkpoint, str]:
    """The checkpoint at `path`, on the CPU, and its digest."""
    data = path.read_bytes()
    body, digest = memoryview(data)[:-_DIGEST_BYTES], data[-_DIGEST_BYTES:]
    if body[-len(_CHECKSUM_LABEL) :] != _CHECKSUM_LABEL:
        raise unusable(path, "it is cut short, or `polarmesh train` did not write it")
    if hashlib.sha256(body).hexdigest().encode() != digest:
        raise unusable(path, "its bytes do not match their checksum")
    try:
        contents = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError) as error:
        raise unusable(path, "it holds more than tensors and plain values") from error
    if not isinstance(contents, dict) or contents.get("format") != FORMAT:
        raise unusable(path, "`polarmesh train` did not write it")
    if contents.get("version") not in range(1, VERSION + 1):
        raise ValueError(
            f"the checkpoint {path} has format version {contents.get('version')}, and this "
            f"polarmesh reads up to version {VERSION}; upgrade polarmesh"
        )
    try:
        fields = {field.name: contents[field.name] for field in dataclasses.fields(Checkpoint)}
        fields["settings"] = _settings(fields["settings"])
    except (KeyError, TypeError) as error:
        raise unusable(path, f"a field is missing or unknown: {error}") from error
    return Checkpoint(**fields), digest.decode()


def _settings(stored: dict[str, Any]) -> Settings:
    return Settings(**{"rule": stored["optimizer"], **stored})


def unusable(path: Path, reason: str) -> ValueError:
    return ValueError(
        f"the checkpoint {path} is damaged: {reason}; restore it from a copy, "
        "or start a new run with another --out and without --resume"
    )
