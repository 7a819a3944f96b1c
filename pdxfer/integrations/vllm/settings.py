"""The connector's `kv_connector_extra_config`. docs/engines.md describes each entry."""

import inspect
from typing import Any

from vllm.config import KVTransferConfig

from pdxfer.cache.tiered import TieredCache
from pdxfer.checks import flag, whole_number
from pdxfer.errors import InvalidArgument
from pdxfer.integrations._transfer_settings import TransferSettings, check_names

_OWN = ("transfers", "push", "bootstrap_port", "cache")
_CACHE_OPTIONS = set(inspect.signature(TieredCache).parameters) - {"pool", "budget", "group"}


class Settings(TransferSettings):
    def __init__(self, transfer_config: KVTransferConfig) -> None:
        given = transfer_config.kv_connector_extra_config
        super().__init__(given, "kv_connector_extra_config", also=_OWN)
        transfers = flag("transfers", given.get("transfers", True))
        self.is_prefill: bool = transfers and transfer_config.is_kv_producer
        self.is_decode: bool = transfers and transfer_config.is_kv_consumer
        self.push = flag("push", given.get("push", False))
        self.bootstrap_port: int | None = given.get("bootstrap_port")
        if self.bootstrap_port is not None:
            self.bootstrap_port = whole_number("bootstrap_port", self.bootstrap_port, 1, 65535)
            if not self.listen.port:
                raise InvalidArgument(
                    f"bootstrap_port is set, and listen is {self.listen}. Give listen a port, "
                    "since the router asks for it only once."
                )
        self.cache: dict[str, Any] | None = given.get("cache")
        if self.cache is not None:
            check_names("cache", self.cache, _CACHE_OPTIONS)
        self.adopts = flag("adopt", (self.cache or {}).get("adopt", False))
        self.events = flag("events", (self.cache or {}).get("events", False))
