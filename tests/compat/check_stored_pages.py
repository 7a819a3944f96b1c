"""Pages outlive the program that stored them, and the last release refuses a newer store."""

import pytest

TOKENS = 96


def test_the_release_refuses_a_store_once_this_code_has_opened_it(programs, tmp_path):
    released, current = programs
    released.save(tmp_path, TOKENS)
    assert current.load(tmp_path, TOKENS) == [TOKENS]
    with pytest.raises(Exception, match=r"version 2, and this pdxfer reads version 1\. Upgrade"):
        released.load(tmp_path, TOKENS)


@pytest.mark.parametrize("layout", ["layer_first", "page_first", "page_first_direct", "page_head"])
@pytest.mark.parametrize("spec", ["gqa", "scales", "mla", "opaque"])
def test_each_kind_of_page(programs, tmp_path, spec, layout):
    writer, reader = programs
    writer.save(tmp_path, TOKENS, spec, layout=layout)
    assert reader.load(tmp_path, TOKENS, spec, layout=layout) == [TOKENS]


def test_pages_shared_across_tp_sizes_and_block_sizes_under_a_cap(programs, tmp_path):
    writer, reader = programs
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
def test_what_sets_prompts_apart_means_the_same(programs, tmp_path, identity):
    writer, reader = programs
    writer.save(tmp_path, TOKENS, **identity)
    assert reader.load(tmp_path, TOKENS) == [0]
    assert reader.load(tmp_path, TOKENS, **identity) == [TOKENS]


def test_pages_without_settings_are_misses_until_they_are_adopted(programs, tmp_path):
    writer, reader = programs
    fields = {"settings": {"rope_theta": 10000}}
    writer.save(tmp_path, TOKENS)
    assert reader.load(tmp_path, TOKENS, fields=fields) == [0]
    assert reader.load(tmp_path, TOKENS, fields=fields, adopt=True) == [TOKENS]
