"""`make vllm-check`: real vLLM servers with tiny hybrid models, whose weights are random.

The tests of one model share its servers, and the last one restarts prefill.
"""

import contextlib
import functools
import os
from types import SimpleNamespace

import pytest
import serving
import torch
import transformers
from vllm_servers import ENVIRONMENT, ROOT, pdxfer_config, proxy, vllm

pytestmark = pytest.mark.timeout(3600)

SHAPE = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
}
CONFIGS = {
    "qwen3.5": lambda: transformers.Qwen3_5TextConfig(
        **SHAPE,
        layer_types=["linear_attention"] * 3 + ["full_attention"],
        head_dim=64,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
    ),
    "granite": lambda: transformers.GraniteMoeHybridConfig(
        **SHAPE,
        layer_types=["mamba", "mamba", "attention", "mamba"],
        num_local_experts=0,
        num_experts_per_tok=0,
        shared_intermediate_size=256,
        mamba_n_heads=8,
        mamba_d_head=64,
        mamba_d_state=32,
        mamba_n_groups=1,
        mamba_chunk_size=64,
        position_embedding_type="nope",
    ),
    "lfm2": lambda: transformers.Lfm2Config(
        **SHAPE | {"tie_word_embeddings": True},
        layer_types=["conv", "conv", "full_attention", "conv"],
        conv_dim=256,
        block_dim=256,
    ),
    "gemma3": lambda: transformers.Gemma3TextConfig(
        **SHAPE,
        layer_types=["sliding_attention"] * 3 + ["full_attention"],
        head_dim=64,
        sliding_window=160,
    ),
}
# vLLM's CPU build raises IndexError in a Mamba 2 layer if prefix caching is on.
NOT_CACHED_BY_VLLM = ("granite",)
# Its gated delta net has no other dtype.
DTYPES = {"qwen3.5": "bfloat16"}

prompt = functools.partial(serving.prompt, vocabulary=range(5, SHAPE["vocab_size"]))


def generate(server, tokens, **fields):
    """The greedy tokens, each with its logprob."""
    fields |= {"return_token_ids": True, "return_tokens_as_token_ids": True, "logprobs": 0}
    reply = server.post(tokens, **fields)
    assert reply.ok, reply.text
    (choice,) = reply.json()["choices"]
    return list(zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True))


def ids(output):
    return [token for token, _ in output]


@pytest.fixture(scope="module", params=CONFIGS)
def servers(request, tmp_path_factory):
    family = request.param
    folder = tmp_path_factory.mktemp(family)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(CONFIGS[family]()).save_pretrained(folder / "m")

    def start(name, transfer, *options, **environment):
        return vllm(
            *(folder / name, transfer, "--skip-tokenizer-init", "--max-num-seqs=8"),
            *("--max-num-batched-tokens=768", *options),
            *(["--no-enable-prefix-caching"] if family in NOT_CACHED_BY_VLLM else []),
            model=folder / "m",
            dtype=DTYPES.get(family, "float32"),
            PYTHONPATH=os.pathsep.join((ENVIRONMENT["PYTHONPATH"], f"{ROOT}/build/torchvision")),
            **environment,
        )

    cache = {"host_bytes": "128MiB", "storage": f"file://{folder}/store"}
    forgetful = {"kv_connector": "Forgetful", "kv_connector_module_path": "forgetful"}
    with contextlib.ExitStack() as stack:
        prefill = stack.enter_context(start("prefill", pdxfer_config("kv_producer", cache=cache)))
        decode = stack.enter_context(start("decode", pdxfer_config("kv_consumer") | forgetful))
        front = stack.enter_context(proxy(folder / "proxy", prefill.ready(), decode.ready()))
        yield SimpleNamespace(
            family=family,
            folder=folder,
            start=start,
            prefill=prefill,
            decode=decode,
            front=front.ready(),
        )


def alone(servers, start):
    """A prompt that is `start` and one more token, and what one server generates after it.

    Without a router, decode is one plain server. vLLM's kernels for a prompt and for one token
    round differently, so the numbers are equal only if it too has a step for that last token.
    """
    (last, _), *rest = generate(servers.decode, start, max_tokens=13, cache_salt="alone")
    return [*start, last], rest


@pytest.mark.parametrize("length", [8, 128, 640, 700, 1500])
def test_output_equals_one_servers_and_decode_computes_no_prompt(servers, length):
    tokens, expected = alone(servers, prompt(length, seed=length))
    computed = servers.decode.computed_tokens()
    assert generate(servers.front, tokens) == expected
    assert servers.decode.computed_tokens() - computed == 1
    for server in (servers.prefill, servers.decode):
        server.wait_until_no_block_is_held()


def test_zeroing_the_states_and_windows_changes_the_tokens(servers):
    tokens, expected = alone(servers, prompt(300, seed=1))
    assert ids(generate(servers.front, tokens, request_id="forget")) != ids(expected)


def assert_close(output, expected):
    """For a prompt that was computed in other steps than on one server, which round differently."""
    assert ids(output) == ids(expected)
    assert dict(output) == pytest.approx(dict(expected), abs=0.15)


def test_two_prefill_ranks_fill_one_decode_ranks_states(servers):
    if servers.family not in ("qwen3.5", "granite"):
        pytest.skip("Only these two have a convolution state of several parts.")
    tokens, expected = alone(servers, prompt(200, seed=4))
    with (
        servers.start("tp2", pdxfer_config("kv_producer"), "--tensor-parallel-size=2") as prefill,
        proxy(servers.folder / "tp2-proxy", prefill.ready(), servers.decode) as front,
    ):
        assert_close(generate(front.ready(), tokens, max_tokens=4), expected[:4])


def test_a_restarted_prefill_hits_its_stored_cache(servers):
    prefill, first = servers.prefill, prompt(1400, seed=2)
    # vLLM itself keeps the state at a block's end, which a prompt needs that is asked again.
    later = [first + prompt(100, seed=3)] + [first] * (servers.family not in NOT_CACHED_BY_VLLM)
    generate(servers.front, first)
    prefill.wait_until_all_is_stored()
    prefill.kill()
    prefill.start()
    prefill.ready()
    for tokens in later:
        computed = prefill.computed_tokens()
        output = generate(servers.front, tokens, max_tokens=4)
        assert prefill.computed_tokens() - computed <= 128
        expected = generate(servers.decode, tokens, max_tokens=4, cache_salt="alone")
        assert_close(output, expected)
    assert prefill.metric("pdxfer_cache_hit_tokens_total", tier="storage") >= 1280
