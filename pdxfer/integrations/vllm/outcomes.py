"""The ways in which a transfer ends, as the `outcome` label of the metrics names them.

A failure of the roles is named by its error's class, such as `SpecMismatch` or `PeerLost`.
"""

from collections.abc import Iterable
from typing import TypeVar

from pdxfer.errors import PdxferError, Rejected
from pdxfer.integrations.vllm.commands import Received, Sent, Transfer
from pdxfer.transport.stats import TransferStats

DONE = "done"
SKIPPED = "skipped"
"""There was nothing to move, or vLLM must compute the prompt anyway, as for prompt logprobs."""
CANCELLED = "Cancelled"
"""This server's client left."""
ABORTED = "Aborted"
"""The other side ended the request, usually because its client left."""
UNCLAIMED = "Unclaimed"
"""Prefill's lease ended, and no decode had asked for the prompt."""
PREEMPTED = "Preempted"
"""Prefill lost the request's blocks, and did not start again while decode could wait."""
NOT_QUEUED = "NotQueued"
"""In push mode, prefill did not say that it has the request. It has probably refused it."""
NOT_ALLOWED = "NotAllowed"
BAD_PARAMETERS = "BadParameters"
PROMPT_MISMATCH = "PromptMismatch"
MEDIA_MISSING = "MediaMissing"
CACHE_MISS = "miss"
"""The cache no longer had what a lookup had found. That is no transfer, and is never counted."""

# These outcomes' counters start at 0, because Prometheus sees no rise in a series that starts at 1.
USUAL_FAILURES = (
    CANCELLED,
    ABORTED,
    UNCLAIMED,
    PREEMPTED,
    NOT_QUEUED,
    NOT_ALLOWED,
    BAD_PARAMETERS,
    PROMPT_MISMATCH,
    MEDIA_MISSING,
    "SpecMismatch",
    "PeerUnreachable",
    "PeerLost",
    "Timeout",
    "AuthenticationFailed",
    "ChecksumMismatch",
    "TransportError",
)

# The request is sound in these cases, so decode computes it under either of vLLM's policies.
ALWAYS_COMPUTED_HERE = (PROMPT_MISMATCH, PREEMPTED, NOT_QUEUED, CACHE_MISS)

# When one rank fails, the others are cancelled or hear of an abort. So any other outcome is taken
# for the cause before these are, and a later one of these before an earlier.
_SECONDARY_OUTCOMES = (DONE, CANCELLED, ABORTED, PREEMPTED)

End = TypeVar("End", Sent, Received)


def of_error(error: PdxferError) -> str:
    return ABORTED if isinstance(error, Rejected) else type(error).__name__


def lane_of(stats: TransferStats) -> str:
    return "+".join(stats.lanes) or "none"


def of_another_prompt(own: Transfer, media_on_prefill: object) -> Received:
    """What becomes of a request whose prefill had other tokens or media."""
    if isinstance(media_on_prefill, int) and media_on_prefill > own.media:
        why = (
            f"Prefill's prompt has {media_on_prefill} media items and decode's has {own.media}, so "
            "decode would compute from placeholders. Send the media to both servers."
        )
        return Received(MEDIA_MISSING, why=why)
    why = "Its prefill had another prompt. Do both servers render it alike, also in one time zone?"
    return Received(PROMPT_MISMATCH, why=why)


def root_cause(ends: Iterable[End]) -> End:
    """The report that gives the cause, among those of a request's ranks."""

    def weight(end: End) -> tuple[int, bool]:
        known = end.outcome in _SECONDARY_OUTCOMES
        place = _SECONDARY_OUTCOMES.index(end.outcome) if known else len(_SECONDARY_OUTCOMES)
        return place, end.lane != "none"

    return max(ends, key=weight)
