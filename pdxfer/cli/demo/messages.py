"""What the demo's parent and its two children tell each other."""

from pydantic import BaseModel

from pdxfer.transport.messages import LaneChoice, Transport
from pdxfer.transport.stats import TransferStats


class Settings(BaseModel):
    model: str
    device: str
    transport: Transport
    lane: LaneChoice
    most_tokens: int


class Address(BaseModel):
    """Decode's. It passes through the parent to prefill, which answers with it once connected."""

    address: str


class Turn(BaseModel):
    request_id: str
    prompt: list[int]
    max_new_tokens: int

    @property
    def most_tokens(self) -> int:
        return len(self.prompt) + self.max_new_tokens


class Sent(BaseModel):
    """Prefill's last word on a turn."""

    layers: int
    forward_seconds: float
    wait_seconds: float
    """From the end of the forward pass until decode has everything."""
    stats: TransferStats


class Token(BaseModel):
    token: int


class Answered(BaseModel):
    """Decode's last word on a turn."""
