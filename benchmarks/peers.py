"""NIXL and Mooncake, moving the same fragments as `pdxfer bench` between two processes.

Their clock runs from the first submit until the writer knows that all bytes have landed.
Registration, connection and NIXL's descriptor preparation stay outside it, and so does any
negotiation. Each is tried with one batch a layer and one a request, and the faster counts.
"""

import importlib.util
import multiprocessing
import os
import statistics
import time
import zlib
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Fragments:
    """A workload as a peer sees it. Consecutive blocks are merged into one write, its best case."""

    layers: int
    sizes: list[int]  # of one fragment of each tensor
    pool: int
    moved: int
    device: str

    @classmethod
    def of(cls, work, device: str) -> "Fragments":
        spec = work.spec
        tokens = work.tokens if work.consecutive else spec.block_size
        sizes = [tokens * (t.heads or 1) * t.row_bytes for t in spec.layer(0).tensors]
        counts = work.pool_tokens // tokens, work.tokens // tokens
        return cls(spec.layers, sizes * spec.layers, *counts, device)

    @property
    def total_bytes(self) -> int:
        return sum(self.sizes) * self.moved

    def ids(self, *seed: int) -> np.ndarray:
        return np.random.default_rng(seed).permutation(self.pool)[: self.moved]

    def tensors(self, seed: int) -> list:
        """NumPy's on the CPU, since loading torch would take longer than most measurements."""
        rng = np.random.default_rng(seed)
        noise = [rng.integers(0, 2**63, (self.pool, size // 8)) for size in self.sizes]
        if self.device == "cpu":
            return noise
        return [importlib.import_module("torch").from_numpy(n).to(self.device) for n in noise]


def _address(tensor) -> int:
    return tensor.ctypes.data if isinstance(tensor, np.ndarray) else tensor.data_ptr()


class Nixl:
    error_mode = "peer"  # its default

    def __init__(self, name: str, tensors: list, work: Fragments) -> None:
        build = "nixl_cu13" if importlib.util.find_spec("nixl_cu13") else "nixl_cu12"
        api = importlib.import_module(f"{build}._api")
        config = api.nixl_agent_config(enable_prog_thread=name == "decode", backends=[])
        self.agent, self.work = api.nixl_agent(name, config), work
        self.agent.create_backend("UCX", {"ucx_error_handling_mode": self.error_mode})
        self.bases = [_address(tensor) for tensor in tensors]
        self.memory = "DRAM" if work.device == "cpu" else "VRAM"
        self.agent.register_memory([(_address(t), t.nbytes, 0, "") for t in tensors], self.memory)

    def hello(self) -> tuple:
        return self.agent.get_agent_metadata(), self.bases

    def connect(self, metadata: bytes, bases: list[int]) -> None:
        self.local = self._prepare("NIXL_INIT_AGENT", self.bases)
        self.remote = self._prepare(self.agent.add_remote_agent(metadata), bases)

    def _prepare(self, agent: str, bases: list[int]) -> object:
        sized = zip(bases, self.work.sizes, strict=True)
        rows = [(base, size, 0, size, self.work.pool) for base, size in sized]
        return self.agent.prep_xfer_dlist(agent, np.array(rows, np.uint64), self.memory)

    def write(self, tensors: np.ndarray, src: np.ndarray, dst: np.ndarray) -> None:
        first = tensors[:, None] * self.work.pool
        local, remote = ((first + ids).ravel().astype(np.int32) for ids in (src, dst))
        handle = self.agent.make_prepped_xfer("WRITE", self.local, local, self.remote, remote)
        state = self.agent.transfer(handle)
        while state == "PROC":
            state = self.agent.check_xfer_state(handle)
        if state != "DONE":
            raise RuntimeError(f"NIXL's transfer ended as {state}")
        handle.release()


class UnguardedNixl(Nixl):
    error_mode = "none"  # does not notice a dead peer, and is sometimes faster over TCP


class Mooncake:
    BATCH = 1024  # a whole request at once fails over TCP

    def __init__(self, name: str, tensors: list, work: Fragments) -> None:
        self.engine = importlib.import_module("mooncake.engine").TransferEngine()
        self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
        self.bases = np.array([_address(tensor) for tensor in tensors])
        self.sizes = np.array(work.sizes)
        for tensor in tensors:
            self.engine.register_memory(_address(tensor), tensor.nbytes)

    def hello(self) -> tuple:
        return f"127.0.0.1:{self.engine.get_rpc_port()}", self.bases

    def connect(self, address: str, bases: np.ndarray) -> None:
        self.peer, self.remote = address, bases

    def write(self, tensors: np.ndarray, src: np.ndarray, dst: np.ndarray) -> None:
        size = self.sizes[tensors, None]
        local = (self.bases[tensors, None] + src * size).ravel().tolist()
        remote = (self.remote[tensors, None] + dst * size).ravel().tolist()
        lengths = np.repeat(size, len(src)).tolist()
        for at in range(0, len(local), self.BATCH):
            batch = (column[at : at + self.BATCH] for column in (local, remote, lengths))
            if self.engine.batch_transfer_sync_write(self.peer, *batch):
                raise RuntimeError("Mooncake's transfer failed")


PEERS = {
    "nixl": (Nixl, {}),
    "nixl-tcp": (Nixl, {"UCX_TLS": "tcp,self"}),
    "nixl-tcp-unguarded": (UnguardedNixl, {"UCX_TLS": "tcp,self"}),
    "mooncake-tcp": (Mooncake, {"MC_FORCE_TCP": "1", "MC_TCP_ENABLE_CONNECTION_POOL": "1"}),
}
QUIET = {"UCX_NET_DEVICES": "lo", "NIXL_LOG_LEVEL": "ERROR", "MC_LOG_LEVEL": "ERROR"}


def _start(peer: str, role: str, work: Fragments) -> tuple:
    kind, environment = PEERS[peer]
    os.environ.update(QUIET | environment)
    tensors = work.tensors(seed=len(role))
    return kind(role, tensors, work), tensors


def _digest(tensors: list, ids: np.ndarray) -> int:
    crc = 0
    for tensor in tensors:
        moved = tensor[ids]
        crc = zlib.crc32(moved if isinstance(moved, np.ndarray) else moved.cpu().numpy(), crc)
    return crc


def _decode(peer: str, work: Fragments, pipe) -> None:
    side, tensors = _start(peer, "decode", work)
    pipe.send(side.hello())
    while True:
        ids, before = pipe.recv(), time.process_time()
        pipe.send(None)
        pipe.recv()
        pipe.send((time.process_time() - before, _digest(tensors, ids)))


def _prefill(peer: str, work: Fragments, runs: int, pipe, result) -> None:
    side, tensors = _start(peer, "prefill", work)
    side.connect(*pipe.recv())
    medians = []
    for batches in (work.layers, 1):
        samples = []
        for run in range(runs + 1):
            src, dst = work.ids(batches, run, 0), work.ids(batches, run, 1)
            pipe.send(dst)
            pipe.recv()
            cpu, start = time.process_time(), time.perf_counter()
            for batch in np.split(np.arange(len(tensors)), batches):
                side.write(batch, src, dst)
            seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
            pipe.send(None)
            sent = _digest(tensors, src)
            decode_cpu, received = pipe.recv()
            if received != sent:
                raise RuntimeError(f"{peer} delivered wrong bytes")
            samples.append((seconds, cpu, decode_cpu))
        medians.append(tuple(map(statistics.median, zip(*samples[1:], strict=True))))
    result.send(min(medians))
    os._exit(0)  # the peers' destructors can hang


def measure_peer(peer: str, workload, runs: int, limit: float, device="cpu") -> dict | None:
    """None where the peer failed, or took more than `limit` seconds."""
    work, context = Fragments.of(workload, device), multiprocessing.get_context("spawn")
    (left, right), (read, write) = context.Pipe(), context.Pipe(duplex=False)
    sides = [
        context.Process(target=_decode, args=(peer, work, left), daemon=True),
        context.Process(target=_prefill, args=(peer, work, runs, right, write), daemon=True),
    ]
    for side in sides:
        side.start()
    sides[1].join(limit)
    for side in sides:
        side.kill()
        side.join()
    if not read.poll():
        return None
    (seconds, prefill_cpu, decode_cpu), gigabytes = read.recv(), work.total_bytes / 1e9
    return {
        "gb_per_s": gigabytes / seconds,
        "prefill_cpu_s_per_gb": prefill_cpu / gigabytes,
        "decode_cpu_s_per_gb": decode_cpu / gigabytes,
    }
