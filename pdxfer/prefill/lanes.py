"""Chooses each tensor's lane, from its run length, the kind of memory and the link."""

from dataclasses import dataclass

from pdxfer.errors import Unsupported
from pdxfer.transport.data._ucx import Lane
from pdxfer.transport.data.chosen_path import Medium
from pdxfer.transport.wire.messages import LaneChoice
from pdxfer.unavailable import Unavailable

# From this mean run length a put for each run beats packing. On one host none does: the shared ring
# costs two plain copies on two cores, which is less than the kernel's one. Over TCP only a peer of
# an older release gets puts unasked.
_PUT_FROM_BYTES: dict[Medium, int | None] = {"host": None, "rdma": 8 << 10, "tcp": 256 << 10}


@dataclass(frozen=True)
class LaneRule:
    """The lane of one kind of tensor on one link: `lane`, or put if its runs reach `put_from`."""

    lane: Lane
    put_from: int | None = None
    why_not_mapped: Unavailable | None = None

    @classmethod
    def choose(
        cls,
        wanted: LaneChoice,
        medium: Medium,
        unmapped: Unavailable | None,
        no_puts: Unavailable | None = None,
    ) -> "LaneRule":
        """`unmapped` says why decode's memory is not mapped, and `no_puts` why no put can work."""
        if why := {"mapped": unmapped, "put": no_puts}.get(wanted):
            raise Unsupported(f"lane={wanted!r} is not possible: {why}. Use lane='auto'.")
        if wanted != "auto":
            return cls(Lane[wanted])
        if not unmapped:
            return cls(Lane.mapped)
        return cls(Lane.packed, None if no_puts else _PUT_FROM_BYTES[medium], unmapped)

    @property
    def one_sided(self) -> bool:
        return self.lane is not Lane.packed or self.put_from is not None

    def __str__(self) -> str:
        longer = f", or put for runs from {self.put_from:,} bytes" if self.put_from else ""
        why = f", because {self.why_not_mapped}" if self.why_not_mapped else ""
        return self.lane.name + longer + why
