"""Models with real PEFT adapters. `make models-check` installs PEFT and runs this."""

import peft
import pytest
import torch
from small_models import small_model
from transformers_support import check_resumes, prompt_of, request, roles

import pdxfer
from pdxfer.integrations.transformers import ResumedCache, spec_of


def lora():
    return peft.LoraConfig(r=4, target_modules=["k_proj", "v_proj"], init_lora_weights=False)


@pytest.fixture
def model(tmp_path):
    """A checkpoint with two adapters, of which "default" is active."""
    base = small_model("llama")
    base.save_pretrained(tmp_path)
    model = peft.get_peft_model(type(base).from_pretrained(tmp_path), lora())
    model.add_adapter("other", lora())
    return model.eval()


async def test_a_model_with_an_adapter_resumes_exactly(model):
    await check_resumes(model, prompt_of(20))


def test_the_active_adapter_is_part_of_the_spec(model, tmp_path):
    specs = [spec_of(model)]
    with model.disable_adapter():
        assert spec_of(model) == pdxfer.KVSpec.from_pretrained(tmp_path)
        specs.append(spec_of(model))
    model.set_adapter("other")
    specs += [spec_of(model), spec_of(model.merge_and_unload())]
    assert len(set(specs)) == 4


async def test_a_request_of_another_adapter_is_refused(model):
    async with roles(model) as (prefill, decode):
        async with request(model, prefill, decode, 20) as (cache, incoming):
            model(prompt_of(20), **cache.kwargs)
        model.set_adapter("other")
        with pytest.raises(pdxfer.SpecMismatch, match="computed with the adapter"):
            await ResumedCache.receive(model, decode.pool, incoming)


def test_adapters_in_float32_leave_the_dtype_of_the_cache_alone():
    assert (
        spec_of(peft.get_peft_model(small_model("llama").to(torch.bfloat16), lora())).dtype
        == "bfloat16"
    )


def test_learned_prompts_are_refused():
    tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(pdxfer.Unsupported, match="learned prompts"):
        spec_of(peft.get_peft_model(small_model("llama"), tuning))
