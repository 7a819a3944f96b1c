"""Each transfer is counted once under its cause, and the alert rules fire on what is counted."""

import functools
import json
import shutil
import subprocess
from pathlib import Path

import prometheus_client
import pytest
from rig import run
from routing import DONE, FOR_DECODE, at_once, from_prefill, prefilled, prompt

from pdxfer.integrations.vllm import PdxferConnector

pytestmark = pytest.mark.parametrize("engine", ["sync"], indirect=True)

RULES = Path(__file__).parents[2] / "examples/vllm-alerts.yml"
TOKENS = 50


def not_allowed(engine, prefill, decode):
    params = prefilled(prefill, "r", prompt(TOKENS))
    by_name = [one.replace("127.0.0.1", "localhost") for one in params["remote_addresses"]]
    decode.add("r", prompt(TOKENS), params | {"remote_addresses": by_name})


def no_addresses(engine, prefill, decode):
    params = prefilled(prefill, "r", prompt(TOKENS))
    decode.add("r", prompt(TOKENS), params | {"remote_addresses": None})


def another_prompt(engine, prefill, decode):
    decode.add("r", prompt(TOKENS), prefilled(prefill, "r", prompt(TOKENS, 1)))


def another_model(engine, prefill, decode):
    other = engine("producer", block=32, lease=0.1)
    decode.add("r", prompt(TOKENS), prefilled(other, "r", prompt(TOKENS)))


def dead_prefill(engine, prefill, decode):
    engine.kill(dead := engine("producer"))
    decode.add("r", prompt(TOKENS), from_prefill(dead.addresses))


def never_sent(engine, prefill, decode):
    decode.add("r", prompt(TOKENS), from_prefill(prefill.addresses))


def counted(server, family):
    return {
        name.removeprefix(f"{family}."): count
        for name, count in server.metrics.items()
        if name.startswith(f"{family}.")
    }


def scrape(stats):
    """What /metrics has after these statistics, by series."""
    registry = prometheus_client.CollectorRegistry()
    kinds = prometheus_client.Counter, prometheus_client.Gauge, prometheus_client.Histogram
    makers = {kind: functools.partial(kind, registry=registry) for kind in kinds}
    config = type("Config", (), {"kv_transfer_config": None})
    metrics = PdxferConnector.build_prom_metrics(config, makers, ["engine"], {0: ["0"]})
    for sent in stats:
        metrics.observe(sent)
    lines = prometheus_client.generate_latest(registry).decode().splitlines()
    samples = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
    return {series: float(value) for series, value in samples if "_created" not in series}


def level(server, gauge):
    return sum(value for series, value in scrape(server.stats).items() if gauge in series)


def assert_alerts(folder, server, expected):
    """Has Prometheus see all that the server has done as one minute's traffic, for ten minutes."""
    if not shutil.which("promtool"):
        pytest.skip("The counts are right. The rules need promtool, which `make vllm-check` gets.")
    prompts = sum(request.num_prompt_tokens for request in server.requests.values())
    rises = scrape(server.stats) | {"vllm:prompt_tokens_total": prompts}
    inputs = [
        {"series": series, "values": f"0+{rise}x10" if "_total" in series else f"{rise}+0x10"}
        for series, rise in rises.items()
    ]
    firing = {
        "expr": 'group by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "10m",
        "exp_samples": [{"labels": f'{{alertname="Pdxfer{one}"}}', "value": 1} for one in expected],
    }
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": [firing]}
    (file := folder / "test.yml").write_text(
        json.dumps({"rule_files": [str(RULES)], "tests": [test]})
    )
    tried = subprocess.run(["promtool", "test", "rules", file], capture_output=True, text=True)
    assert tried.returncode == 0, tried.stdout + tried.stderr


@pytest.mark.parametrize(
    ("fault", "outcome"),
    [
        (not_allowed, "NotAllowed"),
        (no_addresses, "BadParameters"),
        (another_prompt, "PromptMismatch"),
        (another_model, "SpecMismatch"),
        (dead_prefill, "PeerUnreachable"),
        (never_sent, "Timeout"),
    ],
)
def test_a_failure_is_counted_once_under_its_cause_and_alerts(engine, tmp_path, fault, outcome):
    prefill = engine("producer", lease=30 if fault is another_prompt else 0.1)
    patience = 0.5 if fault is never_sent else 30
    decode = engine("consumer", tp=2, policy="recompute", prefill_timeout=patience)
    fault(engine, prefill, decode)
    run(prefill, decode)
    assert counted(decode, "requests") == {f"decode.{outcome}.none": 1}
    assert counted(decode, "recomputed_tokens") == {outcome: TOKENS}
    assert outcome in "".join(scrape([])), "Prometheus misses the first rise of a new series"
    assert_alerts(tmp_path, decode, ["TransfersFailing", "DecodeRecomputes"])


def test_prompts_that_no_decode_asks_for_alert(engine, tmp_path):
    prefill = engine("producer", lease=0.1)
    prefill.add("r", prompt(TOKENS), FOR_DECODE)
    run(prefill)
    assert counted(prefill, "requests") == {"prefill.Unclaimed.none": 1}
    assert_alerts(tmp_path, prefill, ["PromptsUnclaimed"])


def test_blocks_that_a_hung_prefill_may_write_alert(engine, tmp_path):
    prefill, decode = engine("producer", chunk=32, lane="put"), engine("consumer", lane="put")
    at_once(prefill, decode, "r", prompt(TOKENS))
    cache = next(iter(decode.ranks[0].caches.values()))
    prefill.step()
    run(decode, until=lambda: (cache != -1).any())
    # Its role answers nothing while its lock is held, as if the process were paused.
    with prefill.ranks[0].connector._worker.departures._prefill._reactor.lock:
        decode.abort("r")
        run(decode, until=lambda: level(decode, "quarantined_blocks"))
        assert_alerts(tmp_path, decode, ["BlocksQuarantined"])
    run(prefill, decode)
    assert level(decode, "quarantined_blocks") == 0


@pytest.mark.parametrize("stage", ["in decode's queue", "being filled", "waiting on prefill"])
def test_no_gauge_of_an_idle_server_still_shows_a_request(engine, stage):
    """An engine stops stepping after its last request, and its gauges then stand still."""
    prefill, decode = engine("producer", chunk=32), engine("consumer")
    at_once(prefill, decode, "r", prompt(TOKENS))
    if stage == "being filled":
        prefill.step()
        run(decode, until=lambda: decode.held_blocks)
    side = prefill if stage == "waiting on prefill" else decode
    run(side, until=lambda: level(side, "requests_in_flight"))
    side.abort("r")
    run(side)
    assert level(side, "requests_in_flight") == 0
    assert level(side, "free_blocks") == 63  # vLLM keeps one of the 64 for padding.
    run(prefill, decode)


def test_storage_that_fails_alerts(engine, tmp_path):
    storage = tmp_path / "storage"
    single = engine("both", cache={"host_bytes": "4MiB", "storage": str(storage)})

    def save(name, seed, event):
        single.add(name, prompt(300, seed))
        run(single, until=lambda: single.step() or single.metrics[f"cache_page_events.{event}"])

    save("healthy", 0, "backed_up")
    assert_alerts(tmp_path, single, [])
    storage.rename(tmp_path / "gone")
    storage.touch()
    save("r", 1, "lost")
    assert single.requests["r"].status == DONE
    assert_alerts(tmp_path, single, ["StorageFailing"])


def test_clients_that_leave_raise_no_alert(engine, tmp_path):
    prefill, decode = engine("producer", tp=2, chunk=32), engine("consumer", policy="recompute")
    for number in range(4):
        at_once(prefill, decode, f"stays {number}", prompt(TOKENS, number))
        run(prefill, decode)
    for steps in range(3):
        at_once(prefill, decode, name := f"leaves {steps}", prompt(200, 10 + steps))
        for side in (prefill, decode) * steps:
            side.step()
        for side in (decode, prefill):
            side.abort(name)
        run(prefill, decode)
    assert counted(decode, "requests") == {"decode.done.packed": 4, "decode.Cancelled.none": 3}
    assert sum(counted(prefill, "requests").values()) == 7
    for side in (prefill, decode):
        assert_alerts(tmp_path, side, [])
