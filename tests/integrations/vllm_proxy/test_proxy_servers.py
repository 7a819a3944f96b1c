"""`pdxfer proxy` in front of several fake servers and replicas, some of which are down."""

import asyncio

import pytest
from fake_vllm import answer, prefilled, proxy_before

import pdxfer
from pdxfer.integrations.vllm_proxy import Proxy

pytestmark = pytest.mark.timeout(60)


def share_calls(servers):
    """Lets a test take the next call of a role, whichever of its servers gets it."""
    for server in servers:
        server.calls = servers[0].calls


async def served_by(rig):
    """Serves one request, and returns the prefill and the decode that had it."""
    asked = rig.ask()
    prefill, decode = await rig.prefill.next_call(), await rig.decode.next_call()
    while prefill.params["transfer_id"] != decode.params["transfer_id"]:
        prefill = await rig.prefill.next_call()  # that was of an attempt whose decode was down
    prefilled(prefill)
    answer(decode)
    assert (await asked).status == 200
    return prefill.request.host, decode.request.host


@pytest.fixture
async def rig():
    async with proxy_before(prefills=2, decodes=2) as made:
        share_calls(made.prefills)
        share_calls(made.decodes)
        yield made


async def test_servers_take_turns_and_health_checks_take_none(rig):
    for prefill, decode in 2 * list(zip(rig.prefills, rig.decodes, strict=True)):
        assert (await rig.health())[0] == 200
        assert await served_by(rig) == (prefill.url, decode.url)


@pytest.mark.parametrize("role", [0, 1], ids=["prefill", "decode"])
async def test_a_server_that_is_down_is_passed_by_until_it_is_back(rig, role):
    down, up = (rig.prefills, rig.decodes)[role]
    await down.stop()
    assert {(await served_by(rig))[role] for _ in range(4)} == {up.url}
    await down.start()
    assert down.url in [(await served_by(rig))[role] for _ in range(20)]


@pytest.mark.parametrize("how", ["dies", "drains"])
async def test_a_request_moves_to_another_prefill_when_its_own_fails(rig, how):
    asked, lost, waiting = await rig.both_calls()
    if how == "dies":
        lost.request.transport.close()
    else:
        answer(lost, status=503)
    await waiting.hung_up.wait()
    prefill, decode = await rig.prefill.next_call(), await rig.decode.next_call()
    assert prefill.request.host != lost.request.host
    assert prefill.params["transfer_id"] == decode.params["transfer_id"]
    prefilled(prefill)
    answer(decode, "whole")
    assert await (await asked).text() == "whole"


@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_health_says_whether_a_request_could_be_served(rig, role):
    healthy = {"prefill": True, "decode": True}
    first, second = getattr(rig, f"{role}s")
    await first.stop()
    assert await rig.health() == (200, healthy)
    await second.stop()
    assert await rig.health() == (503, healthy | {role: False})
    reply = await rig.ask()
    assert reply.status == 502
    assert f"No {role} server" in await reply.text()
    first.health = 500
    await first.start()
    assert (await rig.health())[0] == 503
    await second.start()
    assert await rig.health() == (200, healthy)


async def test_a_server_that_hangs_does_not_hold_up_health(rig, monkeypatch):
    monkeypatch.setattr("pdxfer.integrations.vllm_proxy.servers._HEALTH_SECONDS", 3600)
    rig.prefill.health = None
    assert (await rig.health())[0] == 200


async def test_a_route_that_is_passed_on_finds_a_decode_that_is_up(rig):
    await rig.decodes[0].stop()
    asked = rig.ask("/tokenize")
    answer(await rig.decode.next_call(), "tokens")
    assert await (await asked).text() == "tokens"
    await rig.decodes[1].stop()
    assert (await rig.ask("/tokenize")).status == 502


async def test_a_stored_response_is_looked_for_on_each_decode(rig):
    asked = rig.ask("/v1/responses", previous_response_id="resp_1")
    answer(await rig.decode.next_call(), status=404)
    call = await rig.decode.next_call()
    answer(call, call.request.host)
    assert await (await asked).text() == rig.decodes[1].url


async def test_each_replica_is_probed_once_and_gets_requests_by_layer():
    async with proxy_before() as rig:
        replicas = [["a:1", "a:2"], ["b:1", "b:2"], ["c:1", "c:2"]]
        rig.prefill.replicas = replicas
        asked = [rig.ask() for _ in range(6)]
        prefills = [await rig.prefill.next_call() for _ in asked]
        decodes = [await rig.decode.next_call() for _ in asked]
        assert sorted(call.replica for call in prefills) == list("001122")
        assert {call.replica for call in decodes} == {None}
        assert {
            call.params["transfer_id"]: call.params["remote_addresses"] for call in decodes
        } == {call.params["transfer_id"]: replicas[int(call.replica)] for call in prefills}
        assert rig.prefill.probes == 4  # the last one is refused
        for call in prefills:
            prefilled(call, replicas[int(call.replica)])
        for call in decodes:
            answer(call)
        assert {reply.status for reply in await asyncio.gather(*asked)} == {200}


async def test_a_server_that_ignores_the_replica_header_counts_as_one_replica():
    async with proxy_before() as rig:
        rig.prefill.replicas = 100 * [["a:1"]]
        asked, prefill, _ = await rig.both_calls()
        assert (rig.prefill.probes, prefill.replica) == (2, None)
        asked.cancel()


async def test_a_probe_with_a_wrong_key_is_not_held_against_the_server():
    async with proxy_before() as rig:
        asked = rig.ask(headers={"Authorization": "Bearer wrong"})
        answer(await rig.prefill.next_call(), status=401)
        assert (await asked).status == 401
        assert await served_by(rig) == (rig.prefill.url, rig.decode.url)


@pytest.mark.parametrize("url", ["", "ftp://a", "http://a:port", "8200", "a:1,8200"])
def test_a_bad_url_is_named(url):
    with pytest.raises(pdxfer.InvalidArgument, match="--decode"):
        Proxy(["a:1"], [url])
