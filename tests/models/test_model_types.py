"""The config reader and the adapter, against what the models of transformers really do.

The usual run has a sample of model types, which must all work. `make models-check` has every type
that generates text. Each of those must be either right or refused by name, and is skipped, with
the reason, if transformers itself cannot run it at a small size.
"""

import copy
import functools
import importlib
import json
import os
import re

import pytest
import torch
import transformers
from small_models import (
    model_of,
    shrunk_config,
    shrunk_text_config,
    small_fields,
    text_config_class,
)
from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto
from transformers_support import assert_same_answer, generate, left_padded, pool_for, stored

import pdxfer
from pdxfer.integrations.transformers import ResumedCache, spec_of

pytestmark = pytest.mark.slow

SAMPLE = (
    "falcon falcon_h1 gemma4_text glm_moe_dsa jamba kimi_linear llama4_text longcat_flash "
    "mimo_v2_flash nemotron_h qwen4_text"
)
EVERY_TYPE = {
    *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
TYPES = sorted(EVERY_TYPE) if os.environ.get("EVERY_MODEL_TYPE") else SAMPLE.split()
PROMPT, STEPS = 21, 4
TOKENS = torch.randint(3, 200, (1, PROMPT + STEPS), generator=torch.Generator().manual_seed(0))
MOST_PARAMETERS = 30_000_000


@pytest.fixture(autouse=True)
def _without_gradients(one_torch_thread):
    with torch.inference_mode():
        yield


def excuse(outcome, model_type, why):
    (pytest.fail if model_type in SAMPLE.split() else outcome)(f"{model_type}: {why}")


@pytest.fixture
def read(tmp_path, model_type):
    def read(fields):
        (tmp_path / "config.json").write_text(json.dumps(fields))
        try:
            return pdxfer.KVSpec.from_pretrained(tmp_path, dtype="bfloat16", block_size=4)
        except pdxfer.Unsupported as error:
            excuse(pytest.xfail, model_type, f"refused: {error}".replace(f"{tmp_path} ", ""))

    return read


def layers_of(spec):
    return [spec.layer(at) for at in range(spec.layers)]


def saved(config):
    return json.loads(config.to_json_string(use_diff=False))


def run(model, tokens, first, **kwargs):
    """The last logits of a pass over the first tokens, and of one over each of the rest."""
    logits, kwargs = [], kwargs or {"use_cache": True}
    for chunk in (tokens[:, :first], *tokens[:, first:].split(1, dim=1)):
        if chunk.numel():
            output = model(input_ids=chunk, **kwargs)
            assert output.cache is not None, "the model returns no cache"
            kwargs = {"cache": output.cache, "use_cache": True}
            logits.append(output[0][0, -1])
    return torch.stack(logits), kwargs["cache"]


def allocated(cache, number):
    """The bytes that a layer of transformers' own cache has for each token, and for its state."""
    layer = cache.layers[number] if number < len(cache.layers) else None
    by_token = state = 0
    if getattr(layer, "keys", None) is not None and layer.keys.numel():
        is_one = layer.keys.shape == layer.values.shape and torch.equal(layer.keys, layer.values)
        for part in (layer.keys,) if is_one else (layer.keys, layer.values):
            by_token += part[0, :, 0].nbytes
    for rows in getattr(layer, "compressed_states", {}).values():
        by_token += rows[0, 0].nbytes
    # A convolution reads all of its state but the oldest input.
    states = [one[..., 1:] for one in getattr(layer, "conv_states", {}).values() if one is not None]
    states += getattr(layer, "recurrent_states", {}).values()
    states += getattr(layer, "compression_tails", {}).values()
    states += getattr(cache, "linear_cache", [])[number : number + 1]
    state = sum(one.nbytes for one in states if isinstance(one, torch.Tensor))
    return by_token, state


def described(spec, number):
    tensors = spec.layer(number).tensors if number < spec.layers else ()
    sizes = [(tensor.rows, (tensor.heads or 1) * tensor.row_bytes) for tensor in tensors]
    by_token = sum(size for rows, size in sizes if not rows)
    return by_token, sum(rows * size for rows, size in sizes if rows)


def language_model(config):
    """The decoder of a multimodal family, without its encoders and its head."""
    module = type(config).__module__.replace("configuration_", "modeling_")
    classes = vars(importlib.import_module(module)).values()
    fitting = [one for one in classes if getattr(one, "config_class", None) is type(config)]
    decoders = [one for one in fitting if re.search("(?<!PreTrained)Model$", one.__name__)]
    torch.manual_seed(0)
    build = decoders[0]._from_config if decoders else transformers.AutoModel.from_config
    return build(config, dtype=torch.bfloat16).eval()


def small_run(model_type, read):
    """A spec, a small model and its run. If the whole will not run, its language model does."""
    for shrink, build in (
        (shrunk_config, functools.partial(model_of, dtype=torch.bfloat16)),
        (shrunk_text_config, language_model),
    ):
        try:
            config = shrink(model_type)
        except Exception as error:
            why = error
            continue
        spec = read(saved(config))
        try:
            with torch.device("meta"):
                if (count := build(config).num_parameters()) > MOST_PARAMETERS:
                    raise MemoryError(f"it still has {count:,} parameters")
            model = build(config)
            expected, cache = run(model, TOKENS, PROMPT)
            return spec, model, expected, getattr(cache, "self_attention_cache", cache)
        except Exception as error:
            why = error
    return excuse(pytest.skip, model_type, f"It does not run at a small size: {why!r:.250}")


@pytest.mark.parametrize("model_type", TYPES)
def test_the_spec_is_what_the_model_allocates_and_it_resumes_exactly(model_type, read):
    spec, model, expected, own = small_run(model_type, read)
    layers = range(max(len(own), spec.layers))
    assert [described(spec, layer) for layer in layers] == [allocated(own, at) for at in layers]
    for number, layer in enumerate(own.layers[: spec.layers]):
        if window := spec.layer(number).window:
            assert window == getattr(layer, "sliding_window", None)
    if not model.can_generate():
        return

    try:
        pool = pdxfer.KVPool(spec_of(model, block_size=4), 8)
        first = ResumedCache(model, pool, range(8), 0, store=True)
        run(model, TOKENS[:, :PROMPT], PROMPT, **first.kwargs)
    except pdxfer.Unsupported as error:
        excuse(pytest.xfail, model_type, f"the adapter refused: {error}")
    assert layers_of(pool.spec) == layers_of(spec)
    resumed = ResumedCache(model, pool, range(8), PROMPT, store=True)
    logits, _ = run(model, TOKENS[:, PROMPT:], 1, **resumed.kwargs)
    torch.testing.assert_close(logits, expected[1:], rtol=0, atol=0)


@pytest.fixture
def generating(model_type, read):
    """A model in float32, in which other orders of adding give nearly the same logits."""
    _, model, *_ = small_run(model_type, read)
    try:
        generate(model.float(), TOKENS, 2)
    except Exception as error:
        excuse(pytest.skip, model_type, f"It does not generate at a small size: {error!r:.150}")
    return model


@pytest.mark.parametrize("model_type", TYPES)
def test_a_full_hit_and_a_padded_batch_give_the_same_text_or_are_refused(model_type, generating):
    model, prompts = generating, [TOKENS[:, :PROMPT], TOKENS[:, 7:PROMPT]]
    alone = [generate(model, prompt, STEPS) for prompt in prompts]
    pool = pool_for(model)
    full_hit = ResumedCache(model, pool, stored(model, pool, prompts[0]), PROMPT)
    assert_same_answer(generate(model, prompts[0], STEPS, full_hit), alone[0])

    ids, mask = left_padded(prompts)
    blocks, tokens = [pool.alloc(8), pool.alloc(8)], [prompt.shape[1] for prompt in prompts]
    try:
        storing = ResumedCache(model, pool, blocks, [0, 0], store=True)
        generate(model, ids, 1, storing, attention_mask=mask)
    except pdxfer.Unsupported as error:
        excuse(pytest.xfail, model_type, f"the adapter refused: {error}")
    for (answer, logits), own, count in zip(alone, blocks, tokens, strict=True):
        cache = ResumedCache(model, pool, own, count)
        resumed = generate(model, answer[:, : count + 1], STEPS - 1, cache)
        assert_same_answer(resumed, (answer, logits[1:]))


@pytest.mark.parametrize("small", [False, True], ids=["no fields", "only sizes"])
@pytest.mark.parametrize("model_type", TYPES)
def test_absent_fields_mean_what_they_mean_to_transformers(model_type, small, read):
    try:
        kind = text_config_class(model_type) if small else CONFIG_MAPPING[model_type]
        given = small_fields(kind) if small else {}
        written_out = saved(kind(**copy.deepcopy(given)))
    except Exception as error:
        excuse(pytest.skip, model_type, f"It has no such configuration: {error!r:.150}")
    assert layers_of(read({"model_type": kind.model_type, **given})) == layers_of(read(written_out))
