"""The tiered cache: an index of prefixes over the host pool, with storage behind it."""

from pdxfer.cache.tiered.cache import TieredCache, check_cacheable

__all__ = ["TieredCache", "check_cacheable"]
