"""Two loaded models have equal specs only if they compute equal keys and values."""

import pytest
import torch
from small_models import model_of, shrunk_config, small_model
from transformers import AutoModelForCausalLM

import pdxfer
from pdxfer import KVSpec
from pdxfer.integrations.transformers import ResumedCache, spec_of

load = AutoModelForCausalLM.from_pretrained
SCALED = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}


@pytest.fixture
def folder(tmp_path):
    """A model, and in a subfolder the same configuration with other weights."""
    model = small_model("llama")
    model.save_pretrained(tmp_path)
    torch.nn.init.normal_(model.model.layers[1].self_attn.k_proj.weight)
    model.save_pretrained(tmp_path / "tuned")
    return tmp_path


@pytest.mark.parametrize("family", ["llama", "qwen3_next", "gpt_oss", "deepseek_v4", "gemma3"])
def test_a_loaded_model_has_the_spec_of_its_folder(tmp_path, family):
    model = model_of(shrunk_config(family), torch.bfloat16)
    model.save_pretrained(tmp_path)
    loaded, read = spec_of(type(model).from_pretrained(tmp_path)), KVSpec.from_pretrained(tmp_path)
    assert (loaded, loaded.settings) == (read, read.settings)


async def test_another_rope_scaling_is_refused_by_name(folder):
    plain, scaled = load(folder), load(folder, rope_parameters=SCALED)
    source, target = (pdxfer.KVPool(spec_of(model), 1) for model in (plain, scaled))
    async with pdxfer.Prefill(source) as prefill, pdxfer.Decode(target) as decode:
        with pytest.raises(pdxfer.SpecMismatch, match="setting rope_parameters"):
            await prefill.connect(decode.address)
    with pytest.raises(pdxfer.SpecMismatch, match=r"rope_type 'default', .* needs 'linear'"):
        ResumedCache(scaled, source, [0], 0)


def test_a_subfolder_is_another_model_whether_it_is_named_or_not(folder):
    tuned = load(folder, subfolder="tuned")
    assert spec_of(load(folder)) not in (spec_of(tuned), spec_of(tuned, subfolder="tuned"))
    assert spec_of(tuned, subfolder="./tuned/") == KVSpec.from_pretrained(folder, subfolder="tuned")


def test_weights_that_changed_after_loading_are_another_model(folder):
    model = load(folder)
    before = spec_of(model)
    model.model.layers[0].self_attn.v_proj.weight.data *= 2
    assert spec_of(model) != before


def test_models_from_no_checkpoint_are_told_apart_by_their_weights():
    first, second = small_model("llama"), small_model("llama")
    assert spec_of(first) == spec_of(second)
    torch.nn.init.normal_(second.model.embed_tokens.weight)
    assert spec_of(first) != spec_of(second)
