"""The tiered cache: an index of prefixes over the host pool, with storage behind it."""

from pdxfer.cache.tiered.cache import TieredCache, check_cacheable
from pdxfer.cache.tiered.pending import Load

__all__ = ["Load", "TieredCache", "check_cacheable"]
