"""The tiered cache: an index of prefixes over the host pool, with storage behind it."""

from pdxfer.cache.tiered.cache import TieredCache
from pdxfer.cache.tiered.events import CacheEvent
from pdxfer.cache.tiered.kinds import check_cacheable
from pdxfer.cache.tiered.request import Load
from pdxfer.cache.tiered.search import Hit
from pdxfer.waiting import Pending

__all__ = ["CacheEvent", "Hit", "Load", "Pending", "TieredCache", "check_cacheable"]
