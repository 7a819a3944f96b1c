"""What `pdxfer doctor` finds out. These fields are its JSON."""

from pydantic import BaseModel


class Ucx(BaseModel):
    version: str
    origin: str
    folder: str
    verbs: bool
    transports: dict[str, list[str]]
    """Each transport's devices."""


class RdmaPort(BaseModel):
    name: str
    active: bool
    link_layer: str
    rate: str


class Gpu(BaseModel):
    device: str
    name: str
    compute_capability: str
    memory_bytes: int
    kernel_fault: str | None
    rdma_ports: list[str]
    """The nearest active ones, which it uses unless a role is given `devices`."""


class LaneTrial(BaseModel):
    """A real transfer between two processes on this host."""

    transport: str
    lane: str
    device: str
    works: bool = False
    notes: list[str] = []
    """What was logged, and why it failed."""


class Report(BaseModel):
    pdxfer: str
    python: str
    torch: str
    simd: str
    ucx: Ucx | None
    ucx_fault: str | None
    """Why UCX does not load or start."""
    probe_fault: str | None = None
    """Why the processes that try the lanes did not start or did not finish, if not for UCX."""
    rdma_ports: list[RdmaPort]
    gpus: list[Gpu]
    cuda_kernels_built: bool
    lanes: list[LaneTrial]
    advice: list[str] = []

    @property
    def can_transfer(self) -> bool:
        return any(trial.works for trial in self.lanes)
