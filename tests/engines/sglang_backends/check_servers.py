"""Real SGLang servers with SmolLM2, compared with one server. `make sglang-check` runs this."""

import functools
import uuid

import pytest
from serving import free_port, prompt, until
from sglang_servers import (
    THREADS,
    Server,
    body,
    generate_on_both,
    post_to_both,
    router,
    with_plugin,
)
from sglang_support import skip_unless_isolated
from sglang_tiny_models import tiny_model

pytestmark = pytest.mark.timeout(3600)

SHORT, CHUNKS, LONG = prompt(5, 1), prompt(203, 2), prompt(640, 3)
AT_ONCE = [prompt(length, length) for length in (1, 4, 30, 64, 65, 131)]
LOGPROBS = {"return_logprob": True, "top_logprobs_num": 3}


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    skip_unless_isolated("SGLang")
    return tmp_path_factory.mktemp("logs")


def answers_of_one_server(log, **flags):
    """Returns a function that compares a reply with that server's, which has no back end."""
    with Server(log, **flags) as single:
        single.ready()
        prompts = [SHORT, CHUNKS, *AT_ONCE]
        expected = {tuple(one): single.generate(body(one, **LOGPROBS)) for one in prompts}
    return functools.partial(compare, expected)


def compare(expected, tokens, reply):
    wanted = expected[tuple(tokens)]
    assert reply["output_ids"] == wanted["output_ids"]
    # These show a wrong byte in the KV long before it changes a token.
    ours, theirs = (one["meta_info"]["output_top_logprobs"] for one in (reply, wanted))
    assert [entry[0] for top in ours for entry in top] == pytest.approx(
        [entry[0] for top in theirs for entry in top], abs=1e-3
    )


def check_prompts(generate, check_answer):
    for tokens in (SHORT, CHUNKS, CHUNKS):
        check_answer(tokens, generate(body(tokens, **LOGPROBS)))
    replies = THREADS.map(lambda tokens: generate(body(tokens, **LOGPROBS)), AT_ONCE)
    for tokens, reply in zip(AT_ONCE, replies, strict=True):
        check_answer(tokens, reply)


def check_that_it_still_serves(pair, check_answer):
    check_answer(CHUNKS, generate_on_both(*pair, body(CHUNKS, **LOGPROBS)))
    for server in pair:
        server.check_that_no_page_is_held()


def in_mid_transfer(prefill, decode, tokens=LONG):
    """Starts a long prompt, and returns once some of its chunks have been sent."""
    for server in (prefill, decode):  # This also empties their caches.
        server.check_that_no_page_is_held()
    before, rid = prefill.chunks_computed(), uuid.uuid4().hex
    replies = post_to_both(prefill, decode, body(tokens, rid=rid))
    until(lambda: prefill.chunks_computed() >= before + 3, "three chunks")
    assert decode.metric("pdxfer_requests_in_flight") == 1
    return rid, replies


def check_an_abort(pair, side, tokens=LONG):
    rid, replies = in_mid_transfer(*pair, tokens)
    assert pair[side].post("/abort_request", {"rid": rid}).ok
    assert "Aborted by AbortReq" in replies[1 - side].result().text
    replies[side].result()


class TestSmolLM2:
    @pytest.fixture(scope="class")
    def check_answer(self, logs):
        return answers_of_one_server(logs / "single.log")

    @pytest.fixture(scope="class")
    def starting(self, logs):
        caching = {"disaggregation_decode_enable_radix_cache": True}
        with (
            Server(logs / "prefill.log", "prefill") as prefill,
            Server(logs / "decode.log", "decode", **caching) as decode,
        ):
            yield prefill, decode

    @pytest.fixture(scope="class")
    def pair(self, starting, check_answer):
        return [server.ready() for server in starting]

    def test_the_output_is_that_of_one_server(self, pair, check_answer):
        check_prompts(functools.partial(generate_on_both, *pair), check_answer)
        prefill, decode = pair
        assert decode.metric("pdxfer_requests_total", outcome="done") == 3 + len(AT_ONCE)
        # Of the repeated prompt only what follows its last whole page was sent again.
        tokens = sum(map(len, [SHORT, CHUNKS, *AT_ONCE])) + len(CHUNKS) % 4
        token_bytes = 30 * 2 * 3 * 64 * 4
        assert prefill.metric("pdxfer_bytes_total") == tokens * token_bytes

    def test_it_is_the_same_behind_the_router(self, logs, pair, check_answer):
        for server in pair:
            server.check_that_no_page_is_held()
        with router(logs / "router.log", *pair) as front:
            check_prompts(front.generate, check_answer)

    @pytest.mark.parametrize(
        ("fields", "cause"),
        [
            ({"bootstrap_host": "prefill.invalid"}, "`allow` has only"),
            ({"bootstrap_port": free_port()}, "No directory of ranks answers"),
            ({"bootstrap_room": 0}, "bootstrap_room is 0"),
        ],
    )
    def test_a_bad_request_fails_with_its_cause(self, pair, fields, cause):
        prefill, decode = pair
        meeting = {"bootstrap_host": "127.0.0.1", "bootstrap_port": prefill.bootstrap_port}
        reply = decode.post("/generate", body(SHORT, **meeting, bootstrap_room=7) | fields)
        assert cause in reply.text

    @pytest.mark.parametrize("side", [0, 1], ids=["prefill", "decode"])
    def test_an_abort_in_mid_transfer(self, pair, check_answer, side):
        check_an_abort(pair, side)
        check_that_it_still_serves(pair, check_answer)

    @pytest.mark.parametrize("side", [0, 1], ids=["prefill", "decode"])
    def test_a_server_is_killed_in_mid_transfer_and_restarts_alone(self, pair, check_answer, side):
        _, replies = in_mid_transfer(*pair)
        pair[side].kill()
        reply = replies[1 - side].result()
        assert (reply.status_code, "PeerLost" in reply.text) == (500, True), reply.text
        pair[1 - side].check_that_no_page_is_held()
        pair[side].start()
        pair[side].ready()
        check_that_it_still_serves(pair, check_answer)


@pytest.mark.parametrize(
    ("kind", "tables", "prefills"),
    [
        ("llama", ["kv"], [{"tp_size": 2}, {"pp_size": 2, "page_size": 8}]),
        ("gemma2", ["kv", "swa"], [{}]),
    ],
    ids=["tp-and-pp", "windows"],
)
def test_a_small_random_model(logs, kind, tables, prefills):
    flags = {"model": tiny_model(logs, kind), "skip_tokenizer_init": True}
    if "swa" in tables:
        flags["environment"] = with_plugin(logs, "sglang_window_fix")
    with Server(logs / f"{kind}-decode.log", "decode", **flags) as decode:
        check_answer = answers_of_one_server(logs / f"{kind}-single.log", **flags)
        assert f"pdxfer moves the tables {tables}" in decode.ready().log.read_text()
        for ranks in prefills:
            with Server(logs / f"{kind}-prefill.log", "prefill", **flags, **ranks) as prefill:
                pair = prefill.ready(), decode
                check_prompts(functools.partial(generate_on_both, *pair), check_answer)
                check_an_abort(pair, 1, prompt(2200, 4))
                check_that_it_still_serves(pair, check_answer)
