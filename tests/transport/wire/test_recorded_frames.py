"""One frame of every protocol-1 message, as the first release wrote it.

Names on the wire are those of classes and fields. Both ends of the other tests run the same code,
so only these frames show that a rename would break a released peer. Never record them again.
"""

from pathlib import Path

import msgpack
import pytest
from recorded_rank import SHARD, SPEC

import pdxfer
from pdxfer.transport.wire import codec, messages

_LINES = Path(__file__).with_name("frames-v1.txt").read_text().splitlines()
FRAMES = {kind: bytes.fromhex(frame) for kind, frame in map(str.split, _LINES)}


def fields_of(frame):
    return msgpack.unpackb(frame, strict_map_key=False)


def known_to_the_release(written, recorded):
    """`written` without the fields that were added since, which a released peer ignores."""
    if isinstance(written, dict) and isinstance(recorded, dict):
        return {
            name: known_to_the_release(value, recorded[name])
            for name, value in written.items()
            if name in recorded
        }
    if isinstance(written, list) and isinstance(recorded, list) and len(written) == len(recorded):
        return list(map(known_to_the_release, written, recorded))
    return written


@pytest.mark.parametrize("kind", FRAMES)
def test_a_released_frame_is_read_and_written_back_with_every_field(kind):
    recorded = fields_of(FRAMES[kind])
    written = fields_of(messages.encode(messages.decode(FRAMES[kind])))
    assert known_to_the_release(written, recorded) == recorded


def test_the_spec_and_shard_of_a_hello_mean_what_they_meant():
    assert messages.read_spec_and_shard(messages.decode(FRAMES["Hello"])) == (SPEC, SHARD)

    ours = {"spec": messages.spec_fields(SPEC), "shard": messages.shard_fields(SHARD, range(1, 4))}
    recorded = {name: fields_of(FRAMES["Hello"])[name] for name in ours}
    assert known_to_the_release(fields_of(codec.pack(ours)), recorded) == recorded


@pytest.mark.parametrize(
    ("kind", "error"),
    [("Goodbye", pdxfer.SpecMismatch), ("Withdraw", pdxfer.Timeout), ("Abort", pdxfer.Rejected)],
)
def test_a_failure_keeps_its_class(kind, error):
    assert type(messages.decode(FRAMES[kind]).as_error("A peer", pdxfer.Aborted)) is error


def test_metadata_and_results_are_read():
    assert codec.unpack_mapping(messages.decode(FRAMES["Offer"]).metadata) == {"prompt": [1, 2]}
    assert codec.unpack_mapping(messages.decode(FRAMES["Finish"]).result) == {"token": 42}
