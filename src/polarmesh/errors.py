"""The exception family. Bad arguments raise ValueError or TypeError instead, as in torch."""


class PolarmeshError(RuntimeError):
    """Base of every error that is polarmesh's own."""


class BackendUnavailableError(PolarmeshError):
    """A back end or library that was asked for cannot be used here."""


class CommunicationError(PolarmeshError):
    """A collective failed, or the ranks disagree about it."""


class CommunicationTimeoutError(CommunicationError):
    """A collective did not finish in time."""
