"""stats(), Prometheus, logging and traces, on real transfers."""

import asyncio
import json
import logging
import re

import pytest
from programs import PDXFER, run
from prometheus_client import CollectorRegistry, generate_latest

import pdxfer
from pdxfer.integrations.prometheus import register
from pdxfer.transport.trace import read_spans

pytestmark = pytest.mark.slow

SPEC = pdxfer.KVSpec("m", layers=3, kv_heads=2, head_dim=8, dtype="float32")
BLOCK_BYTES = 3 * 2 * 2 * 16 * 8 * 4


@pytest.fixture
async def roles(tmp_path):
    options = {"lane": "packed", "trace": tmp_path / "trace.json"}
    async with (
        pdxfer.Prefill(pdxfer.KVPool(SPEC, 64), **options) as prefill,
        pdxfer.Decode(pdxfer.KVPool(SPEC, 8), **options) as decode,
    ):
        yield prefill, decode


async def transfer(prefill, decode, name):
    async with decode.expect(name, [0, 1], 32) as incoming:
        async with prefill.send(name, [2, 3], 32, to=decode.address) as out:
            for layer in prefill.pool.layers:
                out.layer(layer)
                await incoming.layer(layer)
        await incoming.done()


async def abort(prefill, decode, name):
    async with decode.expect(name, [0], 16) as incoming:
        await prefill.send(name, [0], 16, to=decode.address).abort()
        with pytest.raises(pdxfer.Aborted):
            await incoming.done()


async def test_stats_count_requests_and_bytes_by_outcome_and_lane(roles):
    prefill, decode = roles
    await transfer(*roles, "a")
    await transfer(*roles, "b")
    await abort(*roles, "c")
    for stats in (prefill.stats(), decode.stats()):
        assert stats["requests"] == {"done": {"packed": 2}, "Aborted": {"none": 1}}
        assert stats["bytes"] == {"done": {"packed": 4 * BLOCK_BYTES}}
        assert stats["grant_wait"]["count"] == stats["last_layer_wait"]["count"] == 2
    assert prefill.stats()["last_layer_wait"]["seconds"] > 0
    decode.expect("d", [4, 5, 6], 48)
    assert (decode.stats()["requests_in_flight"], decode.stats()["free_blocks"]) == (1, 5)


async def test_prometheus_has_the_roles_and_the_cache(roles):
    prefill, _ = roles
    registry, tokens = CollectorRegistry(), list(range(64))
    async with pdxfer.TieredCache(prefill.pool, host_bytes="1MiB") as cache:
        for source in (*roles, cache):
            register(source, registry=registry, rank=0)
        await transfer(*roles, "a")
        await cache.save(tokens, [0, 1, 2, 3])
        await cache.load(tokens, [4, 5, 6, 7])

        def value(name, **labels):
            return registry.get_sample_value(f"pdxfer_{name}", {"rank": "0", **labels})

        assert value("bytes_total", role="decode", outcome="done", lane="packed") == 2 * BLOCK_BYTES
        assert value("last_layer_wait_seconds_bucket", role="prefill", le="+Inf") == 1
        assert value("free_blocks", role="decode") == 8
        assert value("quarantined_blocks", role="decode") == 0
        assert value("cache_hit_tokens_total", tier="host") == 64
    assert generate_latest(registry).count(b"# TYPE pdxfer_requests_total") == 1


async def test_a_label_that_pdxfer_sets_is_refused(roles):
    with pytest.raises(pdxfer.InvalidArgument, match="label 'role'"):
        register(*roles, registry=CollectorRegistry(), role="primary")


async def test_logging_is_quiet_and_names_the_request(roles, caplog):
    caplog.set_level(logging.DEBUG, "pdxfer")
    await transfer(*roles, "good")
    await abort(*roles, "bad")
    assert max(record.levelno for record in caplog.records) < logging.WARNING
    assert caplog.text.count("Request 'good' is done") == 2
    assert caplog.text.count("Request 'bad' failed") == 2


async def test_both_roles_share_one_trace(roles, tmp_path):
    await transfer(*roles, "a")
    await asyncio.gather(*(role.close() for role in roles))
    spans = {(span.track, span.layer): span for span in read_spans(tmp_path / "trace.json")}
    tracks = ["prefill compute", "prefill transfer", "decode transfer", "decode compute"]
    assert set(spans) == {(track, layer) for track in tracks for layer in range(3)}
    for layer in range(3):
        computed, sent, landed, used = (spans[track, layer] for track in tracks)
        assert computed.start < sent.start < landed.end < used.start


@pytest.mark.parametrize("name", ["notes.txt", "missing/trace.json"])
def test_a_trace_never_replaces_another_file(tmp_path, name):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(pdxfer.InvalidArgument, match=name):
        pdxfer.Prefill(pdxfer.KVPool(SPEC, 1), trace=tmp_path / name)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_the_benchmark_traces_both_processes(tmp_path):
    path = tmp_path / "trace.json"
    path.write_text("an earlier run")
    status, output = run(
        PDXFER, "bench", "--workload=gqa", "--runs=1", "--layers=2", "--trace", path
    )
    assert status == 0, output
    events = json.loads(path.read_text())["traceEvents"]
    names = [event["args"]["name"] for event in events if event["name"] == "process_name"]
    assert len({name.rpartition("pid")[2] for name in names}) == 2
    assert {span.layer for span in read_spans(path) if span.track == "decode transfer"} == {0, 1}


def test_the_demo_traces_both_processes_and_draws_it(tmp_path):
    path = tmp_path / "trace.json"
    status, output = run(PDXFER, "demo", "--model=tiny", "--trace", path)
    assert status == 0, output
    tracks = {span.track for span in read_spans(path)}
    assert tracks >= {"prefill compute", "prefill transfer", "decode transfer"}
    assert re.search("Prefill computes +█.*▒.*\nPrefill sends .*[█▒].*\nDecode has .*█", output)
