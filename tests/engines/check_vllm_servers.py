"""`make vllm-check`: real vLLM servers with SmolLM2. In float32, so that tokens compare exactly.

The tests share the servers, and the last ones kill them.
"""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
import requests
import zmq
from serving import MODEL, free_port, prompt, until
from vllm.distributed.kv_events import BlockStored, KVEventBatch
from vllm_servers import pdxfer_config, proxy, router, vllm

pytestmark = pytest.mark.timeout(3600)

BLOCK = 128
ALL_BLOCKS = 44  # of 45 that fit, as vLLM keeps one for padding
CHUNKS = "--max-num-batched-tokens=256"
BOOTSTRAP_PORT = free_port()
PROMPTS = {
    "short": "The capital of France is",
    "chunks": prompt(700, 1),
    "router": "A B C D. " * 40 + "The first four letters are",
    "at once": prompt(1000, 5),
    "mooncake": prompt(200, 6),
    "stored": prompt(300, 2),
    "restarted": prompt(150, 3),
    **{f"many-{n}": prompt(40 + 50 * n, 10 + n) for n in range(6)},
}


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return tmp_path_factory.mktemp("logs")


@pytest.fixture(scope="module")
def pair(logs):
    cache = {"host_bytes": "256MiB", "storage": f"file://{logs}/store", "events": True}
    events = {
        "enable_kv_cache_events": True,
        "publisher": "zmq",
        "endpoint": f"ipc://{logs}/events",
    }
    publish = f"--kv-events-config={json.dumps(events)}"
    for_routers = {"push": True, "listen": f"127.0.0.1:{free_port()}"}
    config = pdxfer_config("kv_producer", cache=cache, bootstrap_port=BOOTSTRAP_PORT, **for_routers)
    with (
        vllm(logs / "prefill", config, CHUNKS, publish) as prefill,
        vllm(logs / "decode", pdxfer_config("kv_consumer")) as decode,
    ):
        yield prefill, decode


@pytest.fixture(scope="module")
def expected(logs, pair):
    with vllm(logs / "alone") as alone:
        alone.ready()
        return {name: alone.complete(tokens) for name, tokens in PROMPTS.items()}


@pytest.fixture(scope="module")
def front(logs, pair):
    with proxy(logs / "proxy", *(server.ready() for server in pair)) as server:
        # A server reports its gauges with its steps, and some tests give one of them no request.
        server.ready().complete([5, 6], max_tokens=1)
        yield server


@pytest.fixture(autouse=True)
def _no_block_leaks(expected, pair, front):
    yield
    for server in pair:
        server.wait_until_no_block_is_held()
        assert server.metric("pdxfer_quarantined_blocks") == 0
        assert server.metric("pdxfer_free_blocks") == ALL_BLOCKS


@pytest.mark.parametrize(
    "names",
    [["short"], ["chunks"], ["chunks"], [f"many-{n}" for n in range(6)]],
    ids=["short", "multi-chunk", "repeated", "concurrent"],
)
def test_output_equals_one_servers_and_decode_computes_no_prompt(expected, pair, front, names):
    _, decode = pair
    computed, done = (
        decode.computed_tokens(),
        decode.metric("pdxfer_requests_total", outcome="done"),
    )
    with ThreadPoolExecutor(len(names)) as threads:
        texts = list(threads.map(front.complete, (PROMPTS[name] for name in names)))
    assert texts == [expected[name] for name in names]
    # vLLM computes a prompt's last token again, for its logits.
    assert decode.computed_tokens() - computed <= len(names)
    assert decode.metric("pdxfer_requests_total", outcome="done") - done == len(names)


def test_the_proxy_streams(expected, front):
    lines = [line for line in front.post(PROMPTS["short"], stream=True).iter_lines() if line]
    pieces = [json.loads(line[6:])["choices"][0]["text"] for line in lines[:-1]]
    assert (len(pieces) > 1, "".join(pieces)) == (True, expected["short"])


def test_a_disconnect_stops_decode(pair, front):
    _, decode = pair
    generated = decode.metric("generation_tokens_total")
    with front.post("Count:", stream=True, max_tokens=2000) as reply:
        next(reply.iter_lines())
    decode.wait_until_no_block_is_held()
    assert decode.metric("generation_tokens_total") - generated < 2000


def test_vllm_router_sends_by_layer_from_its_second_request(logs, expected, pair):
    prefill, decode = pair
    computed = decode.computed_tokens()
    with router(logs / "router", prefill, decode) as front, ThreadPoolExecutor() as threads:
        assert front.ready().complete(PROMPTS["router"]) == expected["router"]
        decode.wait_until_no_block_is_held()
        answered = prefill.metric("generation_tokens_total")
        text = threads.submit(front.complete, PROMPTS["at once"])
        until(lambda: decode.metric("kv_cache_usage_perc"), "decode to grant blocks")
        assert prefill.metric("generation_tokens_total") == answered, "prefill had finished"
        assert text.result() == expected["at once"]
        assert decode.computed_tokens() == computed

        chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
        assert requests.post(f"{front.url}/v1/chat/completions", json=chat, timeout=60).ok
        responses = {"model": MODEL, "input": "Hello", "max_output_tokens": 2}
        assert requests.post(f"{front.url}/v1/responses", json=responses, timeout=60).ok
        assert decode.computed_tokens() == computed


def test_vllm_routers_mooncake_mode(logs, expected, pair):
    prefill, decode = pair
    computed, mode = decode.computed_tokens(), "--kv-connector=mooncake"
    with router(logs / "router", prefill, decode, mode, bootstrap_port=BOOTSTRAP_PORT) as front:
        assert front.ready().complete(PROMPTS["mooncake"]) == expected["mooncake"]
    assert decode.computed_tokens() == computed


def test_events_name_cached_blocks_as_vllms_own_do(logs, pair):
    stored = {"GPU": set(), "CPU": set(), "STORAGE": set()}
    with zmq.Context() as context, context.socket(zmq.SUB) as feed:
        feed.connect(f"ipc://{logs}/events")
        feed.subscribe(b"")
        seeds = itertools.count(100)
        while not feed.poll(1000):  # A new subscriber misses what comes before it is known.
            pair[0].complete(prompt(BLOCK + 1, next(seeds)), max_tokens=1)
        pair[0].complete(tokens := prompt(2 * BLOCK + 1, 7), max_tokens=1)
        while len(stored["STORAGE"]) < 2:
            assert feed.poll(60_000), stored
            for event in msgspec.msgpack.decode(
                feed.recv_multipart()[-1], type=KVEventBatch
            ).events:
                if isinstance(event, BlockStored) and event.token_ids[0] in tokens[::BLOCK]:
                    stored[event.medium].update(event.block_hashes)
    assert stored["GPU"] == stored["CPU"] == stored["STORAGE"]


@pytest.mark.parametrize("addresses", [None, "x", [7], ["no address"]])
def test_bad_parameters_fail_one_request(expected, pair, front, addresses):
    params = {"do_remote_prefill": True, "transfer_id": "t", "remote_addresses": addresses}
    assert pair[1].post("Hello", kv_transfer_params=params).status_code == 500
    assert front.complete(PROMPTS["short"]) == expected["short"]


def test_a_killed_prefill_leaks_nothing_and_restarts_with_its_stored_cache(
    logs, expected, pair, front
):
    prefill, decode = pair
    assert front.complete(PROMPTS["stored"]) == expected["stored"]
    prefill.wait_until_all_is_stored()
    decode.wait_until_no_block_is_held()
    with ThreadPoolExecutor() as threads:
        doomed = threads.submit(front.post, prompt(2000, 4))
        until(lambda: prefill.metric("num_requests_running"), "prefill to begin")
        until(lambda: decode.metric("kv_cache_usage_perc"), "decode to grant blocks")
        prefill.kill()
        assert doomed.result().status_code == 502
    decode.wait_until_no_block_is_held()

    prefill.start()
    prefill.ready()
    assert front.complete(PROMPTS["restarted"]) == expected["restarted"]
    computed = prefill.computed_tokens()
    assert requests.post(f"{decode.url}/reset_prefix_cache", timeout=60).ok
    assert front.complete(PROMPTS["stored"]) == expected["stored"]
    assert prefill.computed_tokens() - computed == 300 - 2 * BLOCK
    assert prefill.metric("pdxfer_cache_hit_tokens_total", tier="storage") == 2 * BLOCK


def test_nothing_older_is_a_hit_after_a_reset(expected, pair, front):
    prefill, _ = pair
    front.complete(PROMPTS["stored"])
    prefill.wait_until_no_block_is_held()
    computed = prefill.computed_tokens()
    assert requests.post(f"{prefill.url}/reset_prefix_cache", timeout=60).ok
    assert front.complete(PROMPTS["stored"]) == expected["stored"]
    assert prefill.computed_tokens() - computed == 300


def test_three_prefill_ranks_under_multi_connector_fill_one_decode_rank(logs, expected, pair):
    _, decode = pair
    assert requests.post(f"{decode.url}/reset_prefix_cache", timeout=60).ok
    computed = decode.computed_tokens()
    multi = {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": {"connectors": [pdxfer_config("kv_producer")]},
    }
    with (
        vllm(logs / "tp3", multi, "--tensor-parallel-size=3") as prefill,
        router(logs / "tp3-router", prefill.ready(), decode) as front,
    ):
        for name in ("short", "restarted"):
            assert front.ready().complete(PROMPTS[name]) == expected[name]
    assert decode.computed_tokens() - computed <= 2
