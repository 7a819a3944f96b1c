"""What belongs to a model's identity, as far as its config.json can say."""

import json

import pytest

import pdxfer
from pdxfer import KVSpec
from pdxfer.cache.layout.pretrained.settings import settings_of

SIZES = {"num_hidden_layers": 4, "hidden_size": 64, "num_attention_heads": 4}
LLAMA = {"model_type": "llama", **SIZES}
GEMMA = {"model_type": "gemma3_text", **SIZES}
NOVEL = {"model_type": "novel", **SIZES}
LLAVA = {"model_type": "llava", "text_config": LLAMA}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def differing(one, other):
    one, other = settings_of(one), settings_of(other)
    return {name for name in {*one, *other} if one.get(name) != other.get(name)}


@pytest.mark.parametrize(
    ("base", "change", "name"),
    [
        (LLAMA, {"rope_theta": 5e5}, "rope_parameters.rope_theta"),
        (LLAMA, {"rope_parameters": {"rope_theta": 5e5}}, "rope_parameters.rope_theta"),
        (LLAMA, {"rope_scaling": {"type": "linear", "factor": 2}}, "rope_parameters.factor"),
        (LLAMA, {"partial_rotary_factor": 0.5}, "rope_parameters.partial_rotary_factor"),
        (LLAMA | {"rope_parameters": {"rope_theta": 1e4}}, {"rope_theta": 5e5}, "rope_theta"),
        (
            LLAMA | {"rope_parameters": {"rope_theta": 1e4}},
            {"rope_scaling": YARN},
            "rope_scaling.factor",
        ),
        (
            LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 2}},
            {"max_position_embeddings": 99},
            "max_position_embeddings",
        ),
        (LLAMA, {"rms_norm_eps": 1e-5}, "rms_norm_eps"),
        (LLAMA, {"hidden_act": "gelu"}, "hidden_act"),
        (LLAMA, {"is_causal": False}, "is_causal"),
        (LLAMA, {"quantization_config": {"bits": 4}}, "quantization_config.bits"),
        (LLAMA, {"model_type": "granite"}, "model_type"),
        (GEMMA, {"rope_local_base_freq": 5}, "rope_parameters.sliding_attention.rope_theta"),
        (GEMMA, {"rope_scaling": YARN}, "rope_parameters.full_attention.factor"),
        (GEMMA, {"sliding_window": 8}, "sliding_window"),
        (GEMMA, {"sliding_window_pattern": 2}, "layer_types"),
        (GEMMA, {"query_pre_attn_scalar": 3}, "query_pre_attn_scalar"),
        (NOVEL, {"never_seen": 0}, "never_seen"),
        (NOVEL, {"top_k": 2}, "top_k"),
        (NOVEL, {"sliding_window_pattern": 2}, "sliding_window_pattern"),
        (NOVEL | {"scales": [*range(999)]}, {"scales": [*range(998), 0]}, "scales"),
        (LLAVA, {"text_config": LLAMA | {"rope_theta": 5}}, "rope_parameters.rope_theta"),
        (LLAVA, {"vision_feature_layer": -1}, "vision_feature_layer"),
        (LLAVA, {"vision_config": {"patch_size": 7}}, "vision_config.patch_size"),
    ],
)
def test_what_changes_the_cache_is_a_setting(base, change, name):
    assert name in differing(base, base | change)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (LLAMA, LLAMA | {"head_dim": 16, "num_key_value_heads": 4, "mlp_bias": False}),
        (LLAMA, LLAMA | {"rope_theta": 10000, "rope_scaling": None, "hidden_size": 64.0}),
        (LLAMA, LLAMA | {"transformers_version": "4.1", "_name_or_path": "/a", "top_k": 5}),
        (LLAMA, LLAMA | {"use_cache": False, "pad_token_id": 3, "attention_dropout": 0.1}),
        (LLAMA, LLAMA | {"max_position_embeddings": 99, "torch_dtype": "float16"}),
        (
            LLAMA | {"rope_theta": 5e5, "rope_scaling": YARN | {"type": "yarn", "beta_fast": 32}},
            LLAMA | {"rope_parameters": YARN | {"rope_theta": 500000}},
        ),
        (GEMMA, GEMMA | {"layer_types": ["sliding_attention"] * 4}),
        (
            LLAMA | {"quantization_config": {"bits": 4, "producer": {"version": "1"}}},
            LLAMA | {"quantization_config": {"bits": 4, "producer": {"version": "2"}}},
        ),
        (
            {"model_type": "qwen2_vl", **SIZES, "rope_scaling": {"type": "mrope"}},
            {"model_type": "qwen2_vl", "text_config": SIZES},
        ),
    ],
)
def test_two_spellings_of_one_model_have_the_same_settings(one, other):
    assert not differing(one, other)


@pytest.mark.parametrize("value", [None, True, -1, 0, 0.5, "x", [], [None], {"a": {}}, {"a": 1}])
@pytest.mark.parametrize("family", ["llama", "gemma4_text", "deepseek_v4", "nemotron_h", "llava"])
def test_no_value_makes_the_settings_fail(family, value):
    names = "num_hidden_layers head_dim layer_types rope_scaling rope_parameters per_layer_config"
    for name in [*names.split(), "compress_ratios", "hybrid_override_pattern", "vision_config"]:
        assert settings_of({"model_type": family, name: value})["model_type"]


async def test_two_files_in_one_folder_do_not_connect_and_the_setting_is_named(tmp_path):
    pools = []
    for name, theta in (("config.json", 10000), ("long.json", 500000)):
        (tmp_path / name).write_text(json.dumps(LLAMA | {"rope_theta": theta}))
        pools.append(pdxfer.KVPool(KVSpec.from_pretrained(tmp_path / name), 1))
    assert pools[0].spec != pools[1].spec
    by_hand = pdxfer.KVPool(KVSpec(str(tmp_path), 4, 4, 16, dtype="float32"), 1)
    assert by_hand.spec == pools[0].spec
    async with pdxfer.Decode(pools[0]) as decode:
        async with pdxfer.Prefill(pools[1]) as prefill:
            with pytest.raises(pdxfer.SpecMismatch, match=r"rope_theta '10000', .* '500000'"):
                await prefill.connect(decode.address)
        async with pdxfer.Prefill(by_hand) as prefill:
            await prefill.connect(decode.address)


def test_each_subfolder_is_a_model_of_its_own(tmp_path):
    for folder in (tmp_path, tmp_path / "a", tmp_path / "b"):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(LLAMA))
    top, a, b, again = (
        KVSpec.from_pretrained(tmp_path, subfolder=name) for name in ("", "a", "b", "./a/")
    )
    assert top != a != b
    assert a == again
