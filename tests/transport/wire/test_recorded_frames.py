"""One frame of every protocol-1 message, as the first release wrote it.

Names on the wire are those of classes and fields. Both ends of the other tests run the same code,
so only these frames show that a rename would break a released peer. Never record them again.
"""

from pathlib import Path

import msgpack
import pytest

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
    spec = pdxfer.KVSpec(
        model="org/name",
        layers=3,
        kv_heads=4,
        head_dim=32,
        block_size=8,
        dtype="float8_e4m3fn",
        layout="NHD",
        scales=True,
        revision="v2",
        v_head_dim=16,
        side_tensors=[pdxfer.TensorSpec("indexer", 17, "uint8")],
        draft_layers=1,
        layer_specs={
            1: pdxfer.LayerSpec(window=20, table="near"),
            2: pdxfer.LayerSpec([pdxfer.TensorSpec("own", 5, "float16", heads=2)]),
        },
        tensor_scales={0: {"k": 0.5}},
    )
    shard = pdxfer.Shard(tp_rank=1, tp_size=2, pp_rank=1, pp_size=2, layers=(1, 4))
    assert messages.read_spec_and_shard(messages.decode(FRAMES["Hello"])) == (spec, shard)

    ours = {"spec": messages.spec_fields(spec), "shard": messages.shard_fields(shard, range(1, 4))}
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
