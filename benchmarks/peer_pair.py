"""Two processes that hold one workload's tensors, and move them with any of the peers."""

import contextlib
import importlib
import multiprocessing
import os
import threading
import time
from collections.abc import Iterator

import numpy as np
import xxhash
from peers import PEERS, Fragments

PATIENCE_SECONDS = 120


class PeerPair:
    """Gives each order to prefill and to decode, which carry it out in `_Side`."""

    def __init__(self, work: Fragments, pipes: list) -> None:
        self.work, self._pipes = work, pipes
        self._rng = np.random.default_rng(0)

    def add(self, peer: str, settings: dict) -> int:
        """Connects a peer, and returns the number to `run` it by."""
        self._order("add", peer, settings)
        (number, prefill_hello), (_, decode_hello) = map(_answer, self._pipes)
        for pipe, hello in zip(self._pipes, (decode_hello, prefill_hello), strict=True):
            pipe.send(("connect", number, hello))
            _answer(pipe)
        return number

    def run(self, number: int) -> tuple[float, float, float]:
        """Moves and checks one request. Returns its seconds, and each side's CPU seconds."""
        prefill, decode = self._pipes
        src, dst = (self._rng.permutation(self.work.pool)[: self.work.moved] for _ in range(2))
        decode.send(("receive", number, dst))
        _answer(decode)
        prefill.send(("send", number, src, dst))
        seconds, prefill_cpu = _answer(prefill)
        decode.send("sent")
        prefill.send(("digest", src))
        sent, (decode_cpu, received) = map(_answer, self._pipes)
        if received != sent:
            raise RuntimeError(f"A peer's decode has the digest {received}, its prefill {sent}.")
        return seconds, prefill_cpu, decode_cpu

    def _order(self, *order) -> None:
        for pipe in self._pipes:
            pipe.send(order)


@contextlib.contextmanager
def peer_pair(work: Fragments) -> Iterator[PeerPair]:
    context, pipes = multiprocessing.get_context("spawn"), []
    with contextlib.ExitStack() as stack:
        for role in ("prefill", "decode"):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(role, work, theirs))
            with theirs:
                process.start()
            stack.callback(process.join)
            stack.callback(process.kill)  # The peers' destructors can hang.
            pipes.append(ours)
        yield PeerPair(work, pipes)


def _answer(pipe):
    # A peer that fails ends the comparison. Leaving it out would flatter pdxfer.
    if not pipe.poll(PATIENCE_SECONDS):
        raise TimeoutError(f"A peer gave no answer in {PATIENCE_SECONDS} s.")
    return pipe.recv()


class _Side:
    def __init__(self, role: str, work: Fragments, pipe) -> None:
        self.role, self.work, self.pipe, self.peers = role, work, pipe, []
        # NumPy asks for huge pages for large arrays, which helps the peers.
        rng = np.random.default_rng(7)
        noise = {size: rng.integers(0, 2**63, (work.pool, size // 8)) for size in set(work.sizes)}
        self.tensors = [
            (noise[size] ^ rng.integers(2**63)).view(np.uint8)
            if role == "prefill"
            else np.full((work.pool, size), 0, np.uint8)
            for size in work.sizes
        ]
        if work.device != "cpu":
            torch = importlib.import_module("torch")
            self.tensors = [torch.from_numpy(each).to(work.device) for each in self.tensors]

    def add(self, peer: str, settings: dict) -> tuple:
        number = len(self.peers)
        self.peers.append(PEERS[peer](f"{self.role}-{number}", self.tensors, self.work, **settings))
        return number, self.peers[number].hello()

    def connect(self, number: int, hello: tuple) -> None:
        self.peers[number].connect(*hello)

    def send(self, number: int, src: np.ndarray, dst: np.ndarray) -> tuple[float, float]:
        cpu, start = time.process_time(), time.perf_counter()
        self.peers[number].send(src, dst)
        return time.perf_counter() - start, time.process_time() - cpu

    def receive(self, number: int, dst: np.ndarray) -> tuple[float, int]:
        cpu = time.process_time()
        self.pipe.send("ready")
        self.peers[number].receive(dst, finished=self.pipe.poll)
        self.pipe.recv()
        cpu, digest = time.process_time() - cpu, self.digest(dst)
        # The peers share these tensors, and one's bytes must not pass the check of the next.
        for tensor in self.tensors:
            tensor[dst] = 0
        if self.work.device != "cpu":
            importlib.import_module("torch").cuda.synchronize()
        return cpu, digest

    def digest(self, ids: np.ndarray) -> int:
        digest = xxhash.xxh3_64()
        for tensor in self.tensors:
            moved = tensor[ids]
            digest.update(moved if self.work.device == "cpu" else moved.cpu().numpy())
        return digest.intdigest()


def _serve(role: str, work: Fragments, pipe) -> None:
    def end_with_parent() -> None:
        multiprocessing.parent_process().join()
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    side = _Side(role, work, pipe)
    while True:
        method, *arguments = pipe.recv()
        pipe.send(getattr(side, method)(*arguments))
