"""Why a library cannot be used."""

import enum
from collections.abc import Sequence

from polarmesh.errors import BackendUnavailableError


class Failure(enum.StrEnum):
    """The kinds of failure. Their values appear in the JSON of `polarmesh doctor`."""

    NOT_INSTALLED = "not_installed"
    UNSUPPORTED_PLATFORM = "unsupported_platform"
    NO_DRIVER = "no_driver"
    UNLOADABLE = "unloadable"
    TOO_OLD = "too_old"
    WRONG_CUDA_MAJOR = "wrong_cuda_major"
    NEEDS_NEWER_NCCL = "needs_newer_nccl"


class LibraryError(BackendUnavailableError):
    """A native library cannot be used: which kind of failure, why, the fix, and what was tried."""

    def __init__(self, failure: Failure, reason: str, fix: str, tried: Sequence[str] = ()) -> None:
        super().__init__(failure, reason, fix, tried)  # all of them, so that it can be pickled
        self.failure = failure
        self.reason = reason
        self.fix = fix
        self.tried = tuple(tried)

    def __str__(self) -> str:
        tried = ["Tried:", *(f"  {place}" for place in self.tried)] if self.tried else []
        return "\n".join([self.reason, *tried, f"Fix: {self.fix}"])


class RejectedFileError(Exception):
    """One file will not do. The loader may try another, and reports it as a LibraryError."""

    def __init__(self, failure: Failure, why: str, fix: str | None = None) -> None:
        super().__init__(why)
        self.failure = failure
        self.why = why
        self.fix = fix  # None where replacing the file is the fix
