"""Proves that what prefill's kernels write through CUDA IPC arrives in decode's GPU.

Some drivers and PCIe set-ups open a mapping and then lose its stores, with no error. So prefill
writes a random word through one, and decode reads it back before it shares its pool.
"""

import contextlib
import ctypes
import secrets
from collections.abc import Sequence

from pdxfer.cache.layout.planner import Pairing, View
from pdxfer.cache.memory.copier import Copier
from pdxfer.cache.memory.gpu.native import cuda
from pdxfer.errors import OutOfMemory
from pdxfer.transport.data import gpu
from pdxfer.transport.data.contexts import Region
from pdxfer.transport.data.rings import HostBuffer
from pdxfer.transport.wire.messages import Probe, Probed, printable
from pdxfer.unavailable import Unavailable

_WORD_BYTES = 16
# CUDA packs smaller allocations together, and a handle would open their neighbours too.
_TARGET_BYTES = 2 << 20


class Probes:
    """Both sides of the trial, for one role. Used by one thread at a time."""

    def __init__(self, copier: Copier) -> None:
        self._copier = copier
        # One serves every peer, each at a place of its own, since freeing it stalls the whole GPU.
        self._target: cuda.DeviceMemory | None = None
        self._count = 0

    def offer(self, pool: Sequence[Region]) -> Probe | Unavailable:
        """Decode's question, or why its pool cannot be shared whatever the answer."""
        for region in pool:
            if refusal := gpu.share(self._copier, region.address, region.size).refusal:
                return Unavailable(refusal)
        try:
            if not self._target:
                self._target = cuda.DeviceMemory(self._copier.device.index, _TARGET_BYTES)
        except OutOfMemory:
            return Unavailable("its GPU has no 2 MiB to spare for a trial of CUDA IPC")
        self._count += 1
        address = self._target.address + self._count * _WORD_BYTES % _TARGET_BYTES
        return Probe(memory=gpu.share(self._copier, address, _WORD_BYTES))

    def write(self, probe: Probe) -> Probed:
        """Prefill's answer. The word goes by the kernel that would write the pool."""
        if not self._copier.has_kernels:
            return Probed(refusal=gpu.NO_KERNELS.reason)
        with contextlib.ExitStack() as held:
            target = gpu.map_shared(self._copier, probe.memory, _WORD_BYTES, held)
            if isinstance(target, Unavailable):
                return Probed(refusal=printable(target.reason))
            word = secrets.token_bytes(_WORD_BYTES)
            source = HostBuffer(self._copier, 4096, held).region.address
            ctypes.memmove(source, word, _WORD_BYTES)
            self._copy_word(source, target.address)
        return Probed(word=word)

    def check(self, offset: int, answer: Probed) -> Unavailable | None:
        """Decode's verdict on the probe that had this offset: why not to share its pool."""
        assert self._target, "an answer is taken only after a probe"
        if answer.refusal:
            return Unavailable(answer.refusal)
        with contextlib.ExitStack() as held:
            copy = HostBuffer(self._copier, 4096, held).region.address
            self._copy_word(self._target.address + offset, copy)
            if ctypes.string_at(copy, _WORD_BYTES) == answer.word:
                return None
        return Unavailable(
            "a trial write through CUDA IPC did not arrive, although the driver claims peer access"
        )

    def close(self) -> None:
        if self._target:
            self._target.close()

    def _copy_word(self, src: int, dst: int) -> None:
        def view(address: int) -> View:
            return View(
                address,
                blocks=1,
                block_size=1,
                heads=range(1),
                row_bytes=_WORD_BYTES,
                block_stride=_WORD_BYTES,
                token_stride=_WORD_BYTES,
                head_stride=_WORD_BYTES,
            )

        self._copier.run(Pairing([view(src)], [view(dst)]).plan([0], [0], 0, 1))
