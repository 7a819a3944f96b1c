"""Pages outlive the program that stored them, and both versions may share one store."""

import pytest

TOKENS = 96


@pytest.mark.parametrize("layout", ["layer_first", "page_first", "page_first_direct", "page_head"])
@pytest.mark.parametrize("spec", ["gqa", "scales", "mla", "opaque"])
def test_each_kind_of_page(pair, tmp_path, spec, layout):
    writer, reader = pair
    writer.save(tmp_path, TOKENS, spec, layout=layout)
    assert reader.load(tmp_path, TOKENS, spec, layout=layout) == [TOKENS]


def test_pages_shared_across_tp_sizes_and_block_sizes_under_a_cap(pair, tmp_path):
    writer, reader = pair
    storage = f"file://{tmp_path}?max_bytes=1GiB"
    options = {"layout": "page_head", "tp_lcm_size": 4, "page_size": 32}
    writer.save(storage, TOKENS, tp=4, **options)
    assert reader.load(storage, TOKENS, tp=2, fields={"block_size": 8}, **options) == [TOKENS] * 2


@pytest.mark.parametrize(
    "identity",
    [
        {"prompt": {"adapter": "lora"}},
        {"prompt": {"salt": "tenant"}},
        {"prompt": {"content": {3: b"image"}}},
        {"weights": "step-200"},
        {"fields": {"revision": "v2"}},
    ],
    ids=str,
)
def test_what_sets_prompts_apart_means_the_same(pair, tmp_path, identity):
    writer, reader = pair
    writer.save(tmp_path, TOKENS, **identity)
    assert reader.load(tmp_path, TOKENS) == [0]
    assert reader.load(tmp_path, TOKENS, **identity) == [TOKENS]
