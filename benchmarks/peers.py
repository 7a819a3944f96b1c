"""NIXL and Mooncake, moving the fragments of a `pdxfer bench` workload between two processes.

A peer's clock runs from its first submit until the writer knows that all bytes are in place.
Registration, connection and NIXL's preparing of descriptors stay outside it, and there is no
negotiation. This file must not import pdxfer, so that these processes have only NIXL's own UCX.
"""

import importlib.util
import os
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Fragments:
    """A workload as a peer sees it. Consecutive blocks are merged into one write, its best case."""

    layers: int
    sizes: list[int]  # of one fragment of each tensor
    pool: int  # fragments in each tensor
    moved: int  # fragments of each tensor that a request moves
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


def _address(tensor) -> int:
    return tensor.ctypes.data if isinstance(tensor, np.ndarray) else tensor.data_ptr()


def _nixl_agent(name: str, tcp: bool, guarded: bool):
    """An agent that is not `guarded` does not notice a dead peer, and is often faster.

    It has no progress thread, which would spin through the other contenders' turns. Decode
    polls in its place, which is as fast.
    """
    os.environ.update(UCX_NET_DEVICES="lo", NIXL_LOG_LEVEL="ERROR")
    os.environ["UCX_TLS"] = "tcp,self" if tcp else "all"
    build = "nixl_cu13" if importlib.util.find_spec("nixl_cu13") else "nixl_cu12"
    api = importlib.import_module(f"{build}._api")
    agent = api.nixl_agent(name, api.nixl_agent_config(enable_prog_thread=False, backends=[]))
    agent.create_backend("UCX", {"ucx_error_handling_mode": "peer" if guarded else "none"})
    return agent


def _complete(agent, handle) -> None:
    state = agent.transfer(handle)
    while state == "PROC":
        state = agent.check_xfer_state(handle)
    if state != "DONE":
        raise RuntimeError(f"NIXL's transfer ended as {state}.")
    handle.release()


def _poll_until(agent, finished) -> None:
    # Asking is a system call, so it is done rarely, and the agent gets nearly all of the core.
    while not finished():
        for _ in range(500):
            agent.get_new_notifs()


class DirectNixl:
    """One descriptor for each fragment, from lists that are prepared once, as vLLM does it."""

    def __init__(self, name: str, tensors: list, work: Fragments, tcp, guarded, by_layer) -> None:
        self.agent, self.work = _nixl_agent(name, tcp, guarded), work
        self.batches = np.split(np.arange(len(tensors)), work.layers if by_layer else 1)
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

    def send(self, src: np.ndarray, dst: np.ndarray) -> None:
        for batch in self.batches:
            first = batch[:, None] * self.work.pool
            local, remote = ((first + ids).ravel().astype(np.int32) for ids in (src, dst))
            handle = self.agent.make_prepped_xfer("WRITE", self.local, local, self.remote, remote)
            _complete(self.agent, handle)

    def receive(self, dst: np.ndarray, finished) -> None:
        _poll_until(self.agent, finished)


class StagedNixl:
    """Gathers fragments into a buffer, sends that in one write, and scatters it on arrival.

    SGLang and TensorRT-LLM can do this. Here NumPy makes the copies, and two buffers let
    prefill fill one while decode empties the other.
    """

    BUFFERS = 2

    def __init__(self, name: str, tensors: list, work: Fragments, tcp, guarded, chunk) -> None:
        self.agent = _nixl_agent(name, tcp, guarded)
        self.buffers = np.ones((self.BUFFERS, max(chunk, *work.sizes)), np.uint8)
        self.agent.register_memory([(_address(self.buffers), self.buffers.nbytes, 0, "")], "DRAM")
        # Each write has a tensor, a range of the request's blocks, and a buffer of their shape.
        self.writes = []
        for tensor, size in zip(tensors, work.sizes, strict=True):
            step = max(chunk // size, 1)
            for at in range(0, work.moved, step):
                count = min(step, work.moved - at)
                buffer = self.buffers[len(self.writes) % self.BUFFERS, : count * size]
                self.writes.append((tensor, slice(at, at + count), buffer.reshape(count, size)))
        self.unread_notices = 0

    def hello(self) -> tuple:
        return self.agent.get_agent_metadata(), _address(self.buffers)

    def connect(self, metadata: bytes, buffers_address: int) -> None:
        self.peer = self.agent.add_remote_agent(metadata)
        self.descriptors = [
            [
                self.agent.get_xfer_descs([(_address(buffer) + shift, buffer.nbytes, 0)], "DRAM")
                for shift in (0, buffers_address - _address(self.buffers))
            ]
            for _, _, buffer in self.writes
        ]

    def send(self, src: np.ndarray, dst: np.ndarray) -> None:
        for number, (tensor, blocks, buffer) in enumerate(self.writes):
            if number >= self.BUFFERS:
                self._take_notice()
            # In its default mode, np.take would go through a buffer of its own.
            np.take(tensor, src[blocks], axis=0, out=buffer, mode="clip")
            ends = self.descriptors[number]
            _complete(self.agent, self.agent.initialize_xfer("WRITE", *ends, self.peer, b"full"))
        for _ in self.writes[: self.BUFFERS]:
            self._take_notice()

    def receive(self, dst: np.ndarray, finished) -> None:
        for tensor, blocks, buffer in self.writes:
            self._take_notice()
            tensor[dst[blocks]] = buffer
            self.agent.send_notif(self.peer, b"free")
        _poll_until(self.agent, finished)

    def _take_notice(self) -> None:
        while not self.unread_notices:
            self.unread_notices = sum(map(len, self.agent.get_new_notifs().values()))
        self.unread_notices -= 1


class Mooncake:
    """Its transfer engine over TCP, with one write for each fragment."""

    BATCH = 1024  # A whole request at once fails over TCP.

    def __init__(self, name: str, tensors: list, work: Fragments, by_layer) -> None:
        os.environ.update(MC_FORCE_TCP="1", MC_TCP_ENABLE_CONNECTION_POOL="1", MC_LOG_LEVEL="ERROR")
        self.engine = importlib.import_module("mooncake.engine").TransferEngine()
        self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
        self.batches = np.split(np.arange(len(tensors)), work.layers if by_layer else 1)
        self.bases = np.array([_address(tensor) for tensor in tensors])
        self.sizes = np.array(work.sizes)
        for tensor in tensors:
            self.engine.register_memory(_address(tensor), tensor.nbytes)

    def hello(self) -> tuple:
        return f"127.0.0.1:{self.engine.get_rpc_port()}", self.bases

    def connect(self, address: str, bases: np.ndarray) -> None:
        self.peer, self.remote = address, bases

    def send(self, src: np.ndarray, dst: np.ndarray) -> None:
        for batch in self.batches:
            size = self.sizes[batch, None]
            local = (self.bases[batch, None] + src * size).ravel().tolist()
            remote = (self.remote[batch, None] + dst * size).ravel().tolist()
            lengths = np.repeat(size, len(src)).tolist()
            for at in range(0, len(local), self.BATCH):
                columns = (column[at : at + self.BATCH] for column in (local, remote, lengths))
                if self.engine.batch_transfer_sync_write(self.peer, *columns):
                    raise RuntimeError("Mooncake's transfer failed.")

    def receive(self, dst: np.ndarray, finished) -> None:
        """Mooncake's own threads do the receiving."""


PEERS = {"nixl": DirectNixl, "staged": StagedNixl, "mooncake": Mooncake}


def settings_to_try(peer: str, tcp: bool) -> list[dict]:
    """Which of these is fastest depends on the workload and the machine, so each is timed."""
    both = (False, True)
    if peer == "mooncake":
        return [{"by_layer": by_layer} for by_layer in both if tcp]
    if peer == "nixl":
        return [{"tcp": tcp, "guarded": g, "by_layer": b} for g in both for b in both]
    staged = (False, 512 << 10), (False, 1 << 20), (True, 1 << 20)
    return [{"tcp": tcp, "guarded": guarded, "chunk": chunk} for guarded, chunk in staged]
