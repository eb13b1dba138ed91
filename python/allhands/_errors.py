"""The exceptions."""


class Error(RuntimeError):
    """What failed, where, and if it is known, why and what to do about it."""

    # Tracebacks and pickles use the public name.
    __module__ = "allhands"

    cause: str | None = None
    """The id of the cause, such as `collective-mismatch`."""
    rank: int | None = None
    """The rank that first noticed."""
    peer: int | None = None
    """The rank that it is about."""
    link: str | None = None
    """The path between ranks on which it happened."""
    advice: str | None = None
    """What to try."""


class ArgumentError(Error, ValueError):
    """An argument or a setting has a bad value. Only this call fails."""

    __module__ = "allhands"


class UsageError(Error):
    """Calls do not fit together, within a rank or between ranks."""

    __module__ = "allhands"


class PeerError(Error):
    """Another rank died or left."""

    __module__ = "allhands"


class Timeout(Error, TimeoutError):
    """The other ranks did not come in time."""

    __module__ = "allhands"

    cause: str | None = "rank-late-or-stuck"
