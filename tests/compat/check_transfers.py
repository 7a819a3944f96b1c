"""A fleet is upgraded one role at a time, so each version must serve the other."""

import pytest

import pdxfer

TOKENS = 75
SAID = ({"prompt": [1, 2, 3], "raw": b"\xff"}, {"token": 42})


def transfer(prefill, decode, request_id="r", to=None, **receiving):
    """Returns the lanes that carried it. Decode has checked every byte by then."""
    received = decode.begin("receive", request_id, TOKENS, **receiving)
    lanes = prefill.send(request_id, TOKENS, to)
    assert all(said == SAID for said in received())
    return lanes


@pytest.mark.parametrize("checksums", [False, True])
@pytest.mark.parametrize("spec", ["gqa", "scales", "mla", "windows", "opaque"])
def test_each_kind_of_cache_on_each_lane(pair, lane, spec, checksums):
    prefill, decode = pair
    prefill.start("Prefill", spec, **lane)
    to = decode.start("Decode", spec, checksums=checksums)
    assert transfer(prefill, decode, "first", to) == {lane["lane"]}
    assert transfer(prefill, decode, "second", to, cached_tokens=32) == {lane["lane"]}


@pytest.mark.parametrize(
    ("sender", "receiver"),
    [
        ({"tp": 4}, {"tp": 2, "fields": {"block_size": 32, "layout": "NHD"}}),
        ({"pp": 2, "spec": "windows"}, {"tp": 2, "spec": "windows", "fields": {"block_size": 8}}),
        ({"tp": 2, "spec": "mla"}, {"tp": 3, "spec": "mla"}),
    ],
)
def test_unequal_replicas(pair, lane, sender, receiver):
    prefill, decode = pair
    prefill.start("Prefill", **sender, checksums=True)
    to = decode.start("Decode", **receiver, **lane)
    assert transfer(prefill, decode, to=to, cached_tokens=5) == {lane["lane"]}


def test_decode_dials(pair, lane):
    prefill, decode = pair
    source = prefill.start("Prefill", tp=2, listen="127.0.0.1:0", **lane)
    decode.start("Decode")
    decode.renew("r", source)
    assert transfer(prefill, decode, source=source) == {lane["lane"]}


def test_a_shared_key_admits_only_those_who_have_it(pair):
    prefill, decode = pair
    to = decode.start("Decode", key="the-key-of-this-fleet")
    prefill.start("Prefill", key="the-key-of-another-fleet")
    with pytest.raises(pdxfer.AuthenticationFailed):
        prefill.send("r", TOKENS, to)
    prefill.close()
    prefill.start("Prefill", key="the-key-of-this-fleet")
    assert transfer(prefill, decode, to=to) == {"mapped"}


def test_an_abort_frees_the_blocks_and_leaves_the_pair_usable(pair, lane):
    prefill, decode = pair
    prefill.start("Prefill", **lane)
    to = decode.start("Decode")
    transfer(prefill, decode, "before", to)

    received = decode.begin("receive", "aborted", TOKENS)
    prefill.send("aborted", TOKENS, to, abort="the client left")
    with pytest.raises(pdxfer.Aborted, match="the client left"):
        received()

    assert (prefill.blocks_in_use(), decode.blocks_in_use()) == (0, 0)
    assert transfer(prefill, decode, "after", to) == {lane["lane"]}


def test_decode_rejects_one_offer_and_leaves_another_half_way(pair, lane):
    prefill, decode = pair
    prefill.start("Prefill", **lane)
    to = decode.start("Decode")

    rejected = decode.begin("reject", "no room")
    with pytest.raises(pdxfer.Rejected, match="no room"):
        prefill.send("rejected", TOKENS, to)
    rejected()

    left = decode.begin("grant_and_leave")
    with pytest.raises(pdxfer.Aborted):
        prefill.send("released early", TOKENS, to, pause=True)
    left()
    assert (prefill.blocks_in_use(), decode.blocks_in_use()) == (0, 0)


def test_another_dtype_is_refused_by_name(pair):
    prefill, decode = pair
    prefill.start("Prefill")
    to = decode.start("Decode", fields={"dtype": "float16"})
    with pytest.raises(pdxfer.SpecMismatch, match=r"\bfloat16"):
        prefill.send("r", TOKENS, to)


@pytest.mark.parametrize("model", ["llama", "mistral", "gemma2", "deepseek_v3"])
def test_specs_that_each_side_reads_from_the_same_config(pair, model_folder, model):
    prefill, decode = pair
    prefill.start("Prefill", model_folder(model))
    to = decode.start("Decode", model_folder(model))
    assert transfer(prefill, decode, to=to) == {"mapped"}
