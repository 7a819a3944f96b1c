"""Gives requests to the rig's engines in the ways that routers do."""

import functools
import random

import serving
from fake_layers import HEADS, WIDTH
from rig import BLOCK, LAYERS, run
from vllm.v1.request import RequestStatus

BLOCK_BYTES = LAYERS * HEADS * BLOCK * WIDTH * 4
DONE, ERROR = RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_ERROR
LOADING = RequestStatus.WAITING_FOR_REMOTE_KVS
FOR_DECODE = {"do_remote_decode": True}

prompt = functools.partial(serving.prompt, vocabulary=range(1000))


def prefilled(prefill, name, tokens, **fields):
    """As a router that calls prefill first."""
    prefill.add(name, tokens, FOR_DECODE, **fields)
    run(prefill, until=lambda: name in prefill.replies)
    return prefill.replies[name]


def at_once(prefill, decode, name, tokens, **options):
    """As `pdxfer proxy`."""
    prefill.add(name, tokens, {"transfer_id": name, **FOR_DECODE})
    return decode.add(name, tokens, from_prefill(prefill.addresses, name), **options)


def from_prefill(addresses, name="t"):
    return {"do_remote_prefill": True, "transfer_id": name, "remote_addresses": addresses}


def moved(engine):
    return sum(count for name, count in engine.metrics.items() if name.startswith("bytes."))


def check_random_traffic(prefill, decode, seed, requests):
    """Requests come and are aborted at random. Each that decode did not abort must end well."""
    chance, aborted = random.Random(seed), set()
    for number in range(requests):
        tokens = prompt(chance.randint(1, 90), seed=chance.randrange(3))
        at_once(prefill, decode, f"r{number}", tokens, max_tokens=chance.randint(1, 20))
        if chance.random() < 0.3:
            prefill.add(f"local {number}", tokens, max_tokens=60)
        for side in chance.choices((prefill, decode), k=chance.randrange(12)):
            side.step()
        if chance.random() < 0.4:
            side, name = chance.choice((prefill, decode)), f"r{chance.randint(0, number)}"
            side.abort(name)
            aborted |= {name} if side is decode else set()
    run(prefill, decode)
    assert {r.status for name, r in decode.requests.items() if name not in aborted} == {DONE}
