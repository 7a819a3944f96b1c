"""The spec and shard in the recorded hello. The release that recorded it imports this too."""

import pdxfer

SPEC = pdxfer.KVSpec(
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
SHARD = pdxfer.Shard(tp_rank=1, tp_size=2, pp_rank=1, pp_size=2, layers=(1, 4))
