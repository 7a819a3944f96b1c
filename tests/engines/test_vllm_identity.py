"""KV is used only where it means the same: the same model, settings, adapter, heads and media."""

import copy
import functools
import json

import pytest
import torch
from fake_layers import HEADS, attention
from rig import run, write_model
from routing import DONE, ERROR, from_prefill, prefilled, prompt
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

pytestmark = pytest.mark.parametrize("engine", ["sync"], indirect=True)

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def changed(model, **fields):
    model = copy.copy(model)
    vars(model).update(fields)
    return model


def computed_after_restart(engine, first, then, **fields):
    """The tokens of a stored prompt of 300 that a second server computes."""
    for make in (first, then):
        server = make("both")
        server.add("r", prompt(300), **fields)
        run(server)
        engine.kill(server)
    return server.computed["r"]


def test_other_settings_are_refused_by_name_and_miss_the_cache(
    engine, cached, model, tmp_path_factory, caplog
):
    folder = tmp_path_factory.mktemp("same name")
    elsewhere = tmp_path_factory.mktemp("config")
    base = write_model(folder)
    config = json.loads((folder / "config.json").read_text())
    (elsewhere / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.01}))
    others = {
        "rope_parameters": write_model(folder, hf_overrides={"rope_parameters": YARN}),
        "rms_norm_eps": write_model(folder, hf_config_path=str(elsewhere)),
        "code_revision": changed(base, code_revision="v2"),
        "compute_dtype": changed(base, dtype=torch.float16),
        "revision": changed(base, revision="v2"),
    }
    prefill = cached("producer", model=base, lease=0.1)
    params = prefilled(prefill, "r", prompt(300))
    run(prefill)
    for setting, other in others.items():
        server = cached("both", model=other)
        transferred = server.add(
            "transferred", prompt(20), from_prefill(params["remote_addresses"])
        )
        server.add("local", prompt(300))
        run(server)
        assert (transferred.status, server.computed["local"]) == (ERROR, 300), setting
        assert setting in caplog.text
    same = cached("both", model=write_model(folder))
    same.add("local", prompt(300))
    run(same)
    assert same.computed["local"] == 300 - 288


def test_an_adapter_is_known_by_its_files(engine, cached, tmp_path_factory, caplog):
    def adapter(number, weights, folder=None):
        folder = folder or tmp_path_factory.mktemp("adapter")
        (folder / "adapter_model.safetensors").write_bytes(weights)
        return LoRARequest("sql", number, str(folder))

    prefill, decode = cached("producer"), engine("consumer")
    first = adapter(1, b"old")
    for name, on_decode, status in (("a", b"new", ERROR), ("b", b"old", DONE)):
        params = prefilled(prefill, name, prompt(300), lora_request=first)
        request = decode.add(name, prompt(300), params, lora_request=adapter(1, on_decode))
        run(prefill, decode)
        assert request.status == status
    assert "LoRA adapter" in caplog.text

    engine.kill(prefill)
    restarted = cached("both")
    folder = tmp_path_factory.mktemp("adapter")
    for number, weights in ((2, b"old"), (3, b"new")):  # the same name and path, loaded anew
        server = restarted if number == 2 else cached("both")
        server.add("r", prompt(300), lora_request=adapter(number, weights, folder))
        run(server)
        assert server.computed["r"] == (300 - 288 if weights == b"old" else 300)


@pytest.mark.parametrize("module", [None, attention(HEADS)], ids=["unknown", "known"])
def test_layers_with_more_heads_than_the_config_keep_their_own_pages(
    engine, cached, model, monkeypatch, module
):
    monkeypatch.setattr(type(model), "get_total_num_kv_heads", lambda self: HEADS // 2)
    make = functools.partial(cached, tp=HEADS, module=module)
    assert computed_after_restart(engine, make, make) == 300 - 288


def test_ranks_that_are_known_to_be_replicas_share_pages(engine, cached):
    wide, narrow = (
        functools.partial(cached, tp=tp, module=attention(HEADS)) for tp in (2 * HEADS, HEADS)
    )
    assert computed_after_restart(engine, wide, narrow) == 300 - 288


def prefilled_with_an_image(prefill):
    image = MultiModalFeatureSpec(None, "image", "a cat", PlaceholderRange(4, 8))
    # The rig's model has no encoder, so the image is taken as encoded already.
    prefill.scheduler._try_schedule_encoder_inputs = lambda request, start, count, budget, **_: (
        None, count, budget, [], []
    )  # fmt: skip
    prefill.scheduler._free_encoder_inputs = lambda request: None
    return prefilled(prefill, "r", prompt(50), mm_features=[image])


@pytest.mark.parametrize("policy", ["fail", "recompute"])
@pytest.mark.parametrize("order", ["prefill first", "at once"])
def test_a_prompt_without_its_media_fails(engine, order, policy, caplog):
    prefill = engine("producer", lease=3600 if order == "at once" else 0.2)
    decode = engine("consumer", policy=policy)
    params = prefilled_with_an_image(prefill)
    if order == "at once":
        params = from_prefill(prefill.addresses, params["transfer_id"])
    samples = [decode.add(name, prompt(50), params) for name in "ab"]
    run(prefill, decode)
    assert ([sample.status for sample in samples], decode.computed) == ([ERROR, ERROR], {})
    assert "Send the media to both servers" in caplog.text


def test_a_refusal_that_comes_after_the_blocks_follows_the_policy(engine):
    prefill, decode = engine("producer"), engine("consumer", policy="recompute")
    params = prefilled_with_an_image(prefill)
    digest = prefilled(engine("producer", lease=0.1), "other", prompt(50))["remote_prompt"]
    request = decode.add("r", prompt(50), params | {"remote_prompt": digest})
    run(prefill, decode)
    assert (request.status, decode.computed["r"]) == (DONE, 50)


def test_scales_that_differ_by_head_refuse_nothing_and_other_scales_do(engine, caplog):
    by_head = attention(
        _k_scale=lambda heads: 0.1 + heads, _k_scale_float=lambda heads: 0.1 + int(heads.max())
    )
    for theirs, ours, status in (
        (by_head, by_head, DONE),
        (attention(_k_scale_float=lambda _: 0.5), attention(_k_scale_float=lambda _: 0.25), ERROR),
    ):
        prefill = engine("producer", tp=2, module=theirs, lease=0.5)
        decode = engine("consumer", tp=2, module=ours)
        request = decode.add("r", prompt(50), prefilled(prefill, "r", prompt(50)))
        run(prefill, decode)
        assert request.status == status
    assert "per-tensor scales" in caplog.text
