import argparse
import importlib
import re
import sys

import pytest
import torch
from programs import EXAMPLES, PDXFER, finish, read_until, run, started
from small_models import one_thread
from transformers import AutoModelForCausalLM, AutoTokenizer

import pdxfer

pytestmark = pytest.mark.slow


def example(name, *flags):
    return sys.executable, EXAMPLES / f"{name}.py", *flags


def listening(name, *flags):
    return started(*example(name, "--address", "127.0.0.1:0", *flags))


def address_of(decode):
    return re.search(r"Listening on (\S+)", read_until(decode, "Listening on"))[1]


def test_with_the_defaults():
    with listening("decode", "--insecure") as decode:
        sent = run(*example("prefill", "--address", address_of(decode), "--insecure"))
        token_bytes = 5 * 2 * 2 * (128 * 2 + 4)  # layers, K and V, heads, a row and its scale
        assert sent == (0, f"round-1: {5 * 64 * token_bytes:,} bytes by mapped\n")
        assert finish(decode) == (0, "1 of 1 rounds passed\n")


def test_with_a_key_and_every_flag(tmp_path):
    assert run(PDXFER, "keygen", tmp_path / "key")[0] == 0
    flags = ["--dtype", "uint8", "--layers", 3, "--pool-blocks", 9, "--blocks", 8, "--rounds", 4]
    flags += ["--device", "cpu"]
    with listening("decode", *flags, "--key-file", tmp_path / "key") as decode:
        flags += ["--address", address_of(decode)]
        status, output = run(*example("prefill", *flags), PDXFER_KEY="not-the-key-of-decode")
        assert status == 1
        assert "AuthenticationFailed: " in output
        status, output = run(*example("prefill", *flags, "--key-file", tmp_path / "key"))
        assert status == 0, output
        status, output = finish(decode)
    assert status == 0
    assert output.endswith("4 of 4 rounds passed\n")


async def test_decode_notices_one_wrong_value(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    common = importlib.import_module("common")
    pool = common.make_pool(argparse.Namespace(layers=5, dtype="bf16", pool_blocks=1, device="cpu"))
    for layer in pool.layers:
        for name, values in common.values(pool, layer, 1, seed=7).items():
            pool.layer(layer)[name][:] = values
    pool.layer(3)["v_scale"][0, 1, 63] += 1
    with listening("decode") as decode:
        async with (
            pdxfer.Prefill(pool) as prefill,
            prefill.send("r", [0], 64, to=address_of(decode), metadata={"seed": 7}) as out,
        ):
            for layer in pool.layers:
                out.layer(layer)
        assert finish(decode) == (1, "r: v_scale of layer 3 is wrong\n0 of 1 rounds passed\n")


@one_thread()
def test_the_model_pair_answers_as_one_process_does_across_block_size_and_layout():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompt = "The river rises in the hills, runs through three towns and a dark forest, and then it"
    tokenizer, model = (
        AutoTokenizer.from_pretrained(name),
        AutoModelForCausalLM.from_pretrained(name),
    )
    with listening("model_decode", "--max-new-tokens", 11) as decode:
        ids = torch.tensor([tokenizer.encode(prompt)])
        expected = tokenizer.decode(model.generate(ids, max_new_tokens=12, do_sample=False)[0])
        flags = "--address", address_of(decode), "--prompt", prompt
        status, output = run(*example("model_prefill", *flags))
        assert status == 0, output
        status, output = finish(decode)
    assert status == 0
    assert output.endswith(f"{expected}\n")
