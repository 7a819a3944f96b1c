"""Prints frames-v1.txt. It runs on the release c5065ab, whose modules it names, and on no other.

Every field that has a default is given another value, so that losing the field shows.
"""

import struct

from recorded_rank import SHARD, SPEC

import pdxfer
from pdxfer.transport import messages as m
from pdxfer.transport.packing import pack_mapping

ipc = m.SharedGpuMemory(handle=m.seal(b"handle"), offset=512, refusal="none")
region = m.RemoteRegion(
    address=1 << 40, size=4096, key=m.seal(b"key"), on_gpu=True, shared=True, ipc=ipc
)

for message in [
    m.Hello(
        role="prefill",
        epoch="0123456789abcdef",
        name="tcp://127.0.0.1:9881",
        spec=m.spec_fields(SPEC),
        shard=m.shard_fields(SHARD, SHARD.layers_of(SPEC)),
        transport="tcp",
        lane="packed",
        checksums=True,
        rendezvous="0f" * 16,
    ),
    m.Keys(
        worker=m.seal(b"decode's worker"),
        regions=[region],
        ring=m.RemoteRegion(address=1 << 41, size=1 << 20, key=None),
        ring_slots=4,
        slot_bytes=1 << 18,
        blocks={"full": 64, "near": 32},
        views=struct.pack("<5q", 0, 1 << 40, 1024, 128, 32),
        token=b"token",
        sees_process=True,
    ),
    m.Ready(worker=m.seal(b"prefill's worker"), one_sided=True, on_gpu=True),
    m.failure(m.Goodbye, pdxfer.SpecMismatch("The dtypes differ.")),
    m.Want(request_id="r1"),
    m.failure(m.Withdraw, pdxfer.Timeout("It took too long."), request_id="r1"),
    m.Renew(request_id="r1"),
    m.Offer(transfer=7, request_id="r1", tokens=48, metadata=pack_mapping("", {"prompt": [1, 2]})),
    m.Grant(transfer=7, cached_tokens=16, block_ids={"full": struct.pack("<3i", 5, 2, 9)}),
    m.Finish(transfer=7, result=pack_mapping("", {"token": 42})),
    m.Done(transfer=7),
    m.failure(m.Abort, pdxfer.Rejected("There is no room."), transfer=7),
    m.Stopped(transfer=7),
]:
    print(type(message).__name__, m.encode(message).hex())
