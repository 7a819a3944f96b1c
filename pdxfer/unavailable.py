"""The one way to say that something cannot be had, where there is a slower way to go on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Unavailable:
    """Returned in place of the thing that was asked for. A failure with no way on is an error."""

    reason: str
    """A clause for a log line or an error, such as "decode's pool is not shared memory"."""

    def __str__(self) -> str:
        return self.reason
