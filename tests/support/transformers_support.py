"""What the tests of the transformers adapter share."""

import contextlib
import copy
import functools

import torch
from small_models import model_of, shrunk_config

import pdxfer
from pdxfer.integrations.transformers import ResumedCache, SendingCache, spec_of

BLOCKS = 64
KINDS = {
    "full": "llama",
    "window": "gemma3_text",
    "indexer": "deepseek_v32",
    "compressed": "deepseek_v4",
    "delta net": "qwen3_5_text",
    "mamba": "granitemoehybrid",
    "convolution": "lfm2",
    "linear": "minimax",
}
"""A family for each kind of cache layer."""


@functools.cache
def model_with(kind):
    """Tests share it, and so must leave it as it is."""
    return model_of(shrunk_config(KINDS[kind]))


def pool_for(model, block_size=4, *, by_table=False, **fields):
    """It is NaN until something is written, so that reading any other row spoils the logits."""
    spec = spec_of(model, block_size=block_size, **fields)
    pool = pdxfer.KVPool(spec, dict.fromkeys(spec.tables, BLOCKS) if by_table else BLOCKS)
    for layer in pool.layers:
        for tensor in pool.layer(layer).values():
            tensor.fill_(torch.nan)
    return pool


def stored(model, pool, prompt, room=16):
    """New blocks that hold the prompt, and have room for more tokens."""
    ids = pool.alloc(pool.spec.blocks_for(prompt.shape[1] + room))
    generate(model, prompt, 1, ResumedCache(model, pool, ids, 0, store=True))
    return ids


def assert_same_answer(found, expected):
    """For runs that add up the same products in another order, as chunks and batches do."""
    assert found[0].tolist() == expected[0].tolist()
    torch.testing.assert_close(found[1], expected[1], atol=2e-3, rtol=2e-3)


def prompt_of(tokens):
    return torch.randint(3, 256, (1, tokens), generator=torch.Generator().manual_seed(tokens))


def left_padded(prompts):
    """The ids of a batch, and its attention mask."""
    rows = [prompt[0] for prompt in prompts]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left")
    return ids, (ids != 0).long()


def generate(model, ids, count, cache=None, **options):
    """The ids with `count` more, and the logits that chose them."""
    output = model.generate(
        ids,
        max_new_tokens=count,
        do_sample=False,
        return_dict_in_generate=True,
        output_logits=True,
        **({"attention_mask": torch.ones_like(ids)} | options),
        **(cache.kwargs if cache is not None else {}),
    )
    return output.sequences, torch.cat(output.logits)


def scattered(pool, tokens):
    order = torch.Generator().manual_seed(pool.spec.block_size)
    return torch.randperm(BLOCKS, generator=order)[: pool.spec.blocks_for(tokens)].tolist()


@contextlib.asynccontextmanager
async def roles(model, **options):
    """Their block sizes and layouts differ."""
    source, target = pool_for(model, 16, layout="HND"), pool_for(model, 5, layout="NHD")
    async with (
        pdxfer.Prefill(source, **options) as prefill,
        pdxfer.Decode(target, **options) as decode,
    ):
        yield prefill, decode


@contextlib.asynccontextmanager
async def request(model, prefill, decode, tokens, cached_on_prefill=0, cached_on_decode=0):
    incoming = decode.expect("r", scattered(decode.pool, tokens), tokens, cached_on_decode)
    ids = scattered(prefill.pool, tokens)
    async with prefill.send("r", ids, tokens, to=decode.address) as out:
        yield SendingCache(model, prefill.pool, ids, out, cached_on_prefill), incoming


async def check_resumes(model, prompt, **options):
    expected, expected_logits = generate(model, prompt, 16)
    async with roles(model, **options) as (prefill, decode):
        async with request(model, prefill, decode, prompt.shape[1]) as (cache, incoming):
            started, _ = generate(model, prompt, 1, cache)
        resumed = await ResumedCache.receive(model, decode.pool, incoming)
    answer, logits = generate(model, started, 15, resumed)
    assert answer.tolist() == expected.tolist()
    assert torch.equal(logits, expected_logits[1:])
    return incoming


def check_compiled(name, how):
    """Compiles "the model" or "its forward", stores a prompt with it, and resumes from that."""
    plain, prompt = model_of(shrunk_config(name, num_hidden_layers=2)), prompt_of(9)
    expected, model = plain(prompt).logits[0, -1], copy.deepcopy(plain)
    if how == "the model":
        model = torch.compile(model, backend="eager")
    else:
        model.forward = torch.compile(model.forward, backend="eager")
    assert spec_of(model) == spec_of(plain)
    pool = pool_for(model)
    with torch.no_grad():
        model(prompt[:, :8], **ResumedCache(model, pool, [0, 1], 0, store=True).kwargs)
    logits = plain(prompt[:, 8:], **ResumedCache(model, pool, [0, 1], 8).kwargs).logits
    torch.testing.assert_close(logits[0, -1], expected, atol=1e-4, rtol=1e-4)
