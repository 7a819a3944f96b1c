"""What storage back ends do without the GIL."""

from collections.abc import Sequence

def checksums(
    names: Sequence[str], addresses: Sequence[Sequence[int]], sizes: Sequence[Sequence[int]], /
) -> bytes:
    """16 bytes for each name: the XXH3-128 of its pieces of memory, itself, and zeros to a KiB."""
