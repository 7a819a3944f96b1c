"""What the demo's parent and its two children tell each other."""

from pydantic import BaseModel

from pdxfer.transport.stats import TransferStats
from pdxfer.transport.wire.messages import LaneChoice, Transport


class CacheSettings(BaseModel):
    name: str
    """Of the host pool that the roles share."""
    storage: str | None


class Settings(BaseModel):
    model: str
    device: str
    transport: Transport
    lane: LaneChoice
    trace: str | None
    most_tokens: int
    cache: CacheSettings | None


class Address(BaseModel):
    """Decode's. It passes through the parent to prefill, which answers with it once connected."""

    address: str


class Turn(BaseModel):
    request_id: str
    prompt: list[int]
    max_new_tokens: int


class Reused(BaseModel):
    """Leading tokens of a prompt that a role found in the cache, by tier."""

    host: int
    storage: int

    @property
    def tokens(self) -> int:
        return self.host + self.storage


class Sent(BaseModel):
    """Prefill's last word on a turn."""

    layers: int
    forward_seconds: float
    wait_seconds: float
    """From the end of the forward pass until decode has everything."""
    stats: TransferStats
    reused: Reused


class Token(BaseModel):
    token: int


class Answered(BaseModel):
    """Decode's last word on a turn."""

    reused: Reused
