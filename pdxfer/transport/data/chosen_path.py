"""What a link turned out to be, for the choice of its lanes, the log and `stats()`."""

import logging
from dataclasses import dataclass
from typing import Literal

log = logging.getLogger(__name__)

Medium = Literal["host", "rdma", "tcp"]


@dataclass(frozen=True)
class ChosenPath:
    """What really carries the bytes to a peer, which may be less than was allowed."""

    medium: Medium
    transports: tuple[str, ...]
    """Each with its device, as in "rc_mlx5/mlx5_0:1"."""
    why_not_rdma: str | None = None
    """Set if it is on TCP although this host has a card."""

    def __str__(self) -> str:
        return f"{self.medium} ({', '.join(self.transports)})"

    def log(self, peer: object) -> None:
        if self.why_not_rdma:
            log.warning(
                "The path to %s is %s, not RDMA, because %s. transport='rdma' refuses such a peer, "
                "and transport='tcp' accepts it without this warning.",
                peer,
                self,
                self.why_not_rdma,
            )
        else:
            log.info("The path to %s is %s.", peer, self)
