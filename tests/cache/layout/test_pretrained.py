import json
import subprocess
import sys

import pytest

import pdxfer
from pdxfer import KVSpec, TensorSpec

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def config(family, layers, hidden, heads, **more):
    usual = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads}
    return {"model_type": family, **usual, **more}


LLAMA = config("llama", 32, 4096, 32, num_key_value_heads=8, torch_dtype="bfloat16")
QWEN2 = config("qwen2", 4, 896, 14, num_key_value_heads=2, sliding_window=512, max_window_layers=3)
DEEPSEEK = config("deepseek_v3", 61, 7168, 128, kv_lora_rank=512, qk_rope_head_dim=64)
GEMMA3 = {
    "model_type": "gemma3",
    "torch_dtype": "bfloat16",
    "text_config": {"model_type": "gemma3_text", "num_hidden_layers": 7, "sliding_window": 1024},
    "vision_config": config("siglip_vision_model", 27, 1152, 16),
}


@pytest.fixture
def read(tmp_path):
    def read(config, **fields):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return KVSpec.from_pretrained(tmp_path, **fields)

    return read


def windows(spec):
    return [spec.layer(layer).window for layer in range(spec.layers)]


@pytest.mark.parametrize(
    ("given", "layers", "kv_heads", "head_dim"),
    [
        (LLAMA, 32, 8, 128),
        (LLAMA | {"num_key_value_heads": None, "head_dim": None}, 32, 32, 128),
        (LLAMA | {"num_hidden_layers": "32", "hidden_size": 4096.0}, 32, 8, 128),
        (config("llama", 40, 5120, 40), 40, 40, 128),
        (QWEN2, 4, 2, 64),
        (config("qwen3", 28, 1024, 16, num_key_value_heads=8, head_dim=128), 28, 8, 128),
        (config("qwen3", 28, 1024, 16, num_key_value_heads=8), 28, 8, 128),
        (config("mistral", 40, 5120, 32, num_key_value_heads=8, head_dim=128), 40, 8, 128),
        (config("gemma", 18, 2048, 8, num_key_value_heads=1, head_dim=256), 18, 1, 256),
        (GEMMA3, 7, 4, 256),
        (config("gemma3n_text", 30, 2048, 8, head_dim=256, num_kv_shared_layers=10), 20, 2, 256),
        ({"model_type": "llava", "text_config": {"model_type": "llama"}}, 32, 32, 128),
        ({"model_type": "gpt2", "n_layer": 24, "n_embd": 1024, "n_head": 16}, 24, 16, 64),
        (config("falcon", 32, 4544, 71, multi_query=True, num_kv_heads=71), 32, 1, 64),
        (config("falcon", 24, 2048, 32, multi_query=False), 24, 32, 64),
        (config("falcon", 60, 8192, 128, new_decoder_architecture=True, num_kv_heads=8), 60, 8, 64),
    ],
)
def test_heads(read, given, layers, kv_heads, head_dim):
    spec = read(given)
    assert (spec.layers, spec.kv_heads, spec.head_dim) == (layers, kv_heads, head_dim)


@pytest.mark.parametrize("family", ["deepseek_v2", "deepseek_v3"])
def test_mla_is_one_latent(read, family):
    spec = read(DEEPSEEK | {"model_type": family, "v_head_dim": 128}, model="m", dtype="bf16")
    assert spec == KVSpec.mla("m", layers=61, latent_dim=576)


def test_an_indexer_is_a_side_tensor_of_the_layers_that_have_one(read):
    sparse = DEEPSEEK | {"num_hidden_layers": 2, "index_head_dim": 128}
    spec = read(sparse | {"indexer_types": ["full", "shared"]}, dtype="fp16")
    latent = TensorSpec("latent", 576, "float16")
    assert spec.layer(0).tensors == (latent, TensorSpec("indexer", 128, "float16"))
    assert spec.layer(1).tensors == (latent,)


def test_among_layers_with_heads_only_the_indexed_have_an_indexer(read):
    kinds = ["full_attention", "indexed_attention"]
    spec = read(config("minimax_m3_vl_text", 2, 64, 8, index_head_dim=16, layer_types=kinds))
    names = [[tensor.name for tensor in spec.layer(layer).tensors] for layer in (0, 1)]
    assert names == [["k", "v"], ["k", "v", "indexer"]]


@pytest.mark.parametrize(
    "differently",
    [{"global_head_dim": 32}, {"per_layer_config": {"01": {"head_dim": 32}}}],
)
def test_layers_that_differ_follow_the_overrides_too(read, differently):
    kinds = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
    spec = read(config("gemma4_text", 2, 64, 4, head_dim=16, **kinds, **differently), scales=True)
    widths = [[tensor.width for tensor in spec.layer(layer).tensors] for layer in (0, 1)]
    assert widths == [[16, 16, None, None], [32, 32, None, None]]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (config("mistral", 2, 64, 8, sliding_window=4096), [4096] * 2),
        (config("mistral", 2, 64, 8, sliding_window=None), [None] * 2),
        (QWEN2 | {"use_sliding_window": False}, [None] * 4),
        (QWEN2 | {"use_sliding_window": True}, [None, None, None, 512]),
        (config("gemma2", 3, 64, 8, sliding_window=32), [32, None, 32]),
        (GEMMA3, [1024] * 5 + [None, 1024]),
        (config("unheard_of", 2, 64, 8, sliding_window=32), [None] * 2),
    ],
)
def test_windows(read, given, expected):
    assert windows(read(given)) == expected


def test_each_window_has_its_own_table(read):
    kinds = ["sliding_attention", "full_attention", "chunked_attention"]
    given = config("m", 3, 64, 8, layer_types=kinds, sliding_window=8, attention_chunk_size=32)
    assert read(given).tables == {"window8": 8, "full": None, "window32": 32}


def test_dtype_is_the_configs_unless_it_is_given(read):
    assert read(LLAMA).dtype == read(GEMMA3).dtype == "bfloat16"
    assert read(QWEN2 | {"dtype": "float16"}).dtype == "float16"
    assert read(QWEN2 | {"torch_dtype": None}).dtype == "float32"
    spec = read(LLAMA, model="m", revision="r", dtype="fp8", block_size=64, layout="nhd")
    assert spec == KVSpec("m", 32, 8, 128, 64, "float8_e4m3fn", "NHD", revision="r")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_folder_and_its_file_are_one_model_however_they_are_spelled(
    tmp_path, monkeypatch, encoding
):
    (tmp_path / "my model").mkdir()
    file = tmp_path / "my model/config.json"
    file.write_text(json.dumps(LLAMA, indent=2), encoding, newline="\r\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    sources = [file, file.parent, "my model/", "./my model/config.json", "~/my model"]
    specs = {KVSpec.from_pretrained(source) for source in sources}
    assert specs == {KVSpec(str(file.parent.resolve()), 32, 8, 128)}


def test_a_hub_name_needs_no_transformers():
    code = (
        f"import sys, pdxfer; spec = pdxfer.KVSpec.from_pretrained({SMOL!r}); "
        f"assert spec == pdxfer.KVSpec({SMOL!r}, 30, 3, 64), spec; "
        "assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


async def test_a_hub_name_and_a_folder_can_be_made_to_match(tmp_path):
    from huggingface_hub import hf_hub_download

    hf_hub_download(SMOL, "config.json", local_dir=tmp_path)

    def prefill(**fields):
        return pdxfer.Prefill(pdxfer.KVPool(KVSpec.from_pretrained(tmp_path, **fields), 1))

    async with pdxfer.Decode(pdxfer.KVPool(KVSpec.from_pretrained(SMOL), 1)) as decode:
        async with prefill() as by_path:
            with pytest.raises(pdxfer.SpecMismatch, match=r"from_pretrained\(\.\.\., model=\)"):
                await by_path.connect(decode.address)
        async with prefill(model=SMOL) as renamed:
            await renamed.connect(decode.address)
            assert renamed.is_connected(decode.address)


@pytest.mark.parametrize(
    ("given", "why"),
    [
        ({"model_type": "rwkv"}, r"\(rwkv\) has recurrent layers"),
        ({"model_type": "mistral3"}, r"\(mistral3\) has no text_config"),
        (config("x", 32, 4096, 32, mamba_d_state=16), r"not know \(mamba_d_state\)"),
        (config("x", 32, 4096, 32, n_kv_groups=4), r"not know \(n_kv_groups\)"),
        (config("x", 1, 64, 8, layer_types=["linear_attention"]), "has linear_attention layers"),
        ({"model_type": "t5", "is_encoder_decoder": True}, r"\(t5\) has an encoder"),
        ({"model_type": "resnet"}, r"\(resnet\) has no num_hidden_layers"),
        (config("x", 1, 100, 8), "hidden_size 100 is no multiple of its 8 heads"),
        (config("x", 3, 64, 8, kv_source_layers=[0, 0, 2]), "kv_source_layers"),
        (config("x", 2, 64, 8, swa_num_key_value_heads=8), r"\(swa_num_key_value_heads\)"),
        (
            config("x", 2, 64, 8, sparse_attention_config={"sparse_index_dim": 8}),
            "sparse_attention",
        ),
    ],
)
def test_what_cannot_be_worked_out_is_refused_by_name(read, given, why):
    with pytest.raises(pdxfer.Unsupported, match=why):
        read(given)


@pytest.mark.parametrize(
    ("given", "fields", "why"),
    [
        ([], {}, "holds a list"),
        (LLAMA | {"num_key_value_heads": "eight"}, {}, "num_key_value_heads of .* is 'eight'"),
        (LLAMA | {"num_hidden_layers": 10**9}, {}, "is 1000000000, .* from 1 to 1024"),
        (LLAMA | {"multi_query": "false"}, {}, "multi_query of .* is 'false'"),
        (LLAMA | {"layer_types": ["full_attention"]}, {}, "each of its 32 layers"),
        (LLAMA, {"blocksize": 64}, "no field blocksize"),
    ],
)
def test_a_bad_value_is_named(read, given, fields, why):
    with pytest.raises(pdxfer.InvalidArgument, match=why):
        read(given, **fields)


def test_a_bad_source_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (tmp_path / "cut.json").write_text('{"model_type": ')
    for source, why in [
        (tmp_path, "config.json"),
        (tmp_path / "cut.json", "cut.json is not JSON: .* line 1"),
        (f"{tmp_path}/absent", "absent is no file or folder"),
        ("org/absent", "org/absent is no local folder, and the download .* failed"),
        (None, "The model is None"),
    ]:
        with pytest.raises(pdxfer.InvalidArgument, match=why):
            KVSpec.from_pretrained(source)
