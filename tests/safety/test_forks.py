"""A forked child never hangs on what it inherits, and never disturbs its parent."""

import multiprocessing
import subprocess
import sys
import time

import pytest
from children import DEADLINE
from ports import free_port

import pdxfer

pytestmark = pytest.mark.slow

# It is a program of its own, so that the child ends as a user's would, through the interpreter.
PROGRAM = """
import os, sys
import pdxfer
from pdxfer import Decode, KVPool, Prefill, blocking

spec = pdxfer.KVSpec("m", layers=1, kv_heads=1, head_dim=64)

def transfer(prefill, decode):
    with decode.expect("r", [0], 16) as incoming:
        with prefill.send("r", [0], 16, decode.address) as out:
            out.layer(0)
        blocking(incoming.done())

def refusal(call):
    try:
        call()
    except pdxfer.InvalidState as error:
        return "forked" in str(error)

with Prefill(KVPool(spec, 2), lane="put") as prefill, Decode(KVPool(spec, 2)) as decode:
    transfer(prefill, decode)
    incoming, out = decode.expect("open", [1], 16), prefill.send("open", [1], 16, decode.address)
    if not os.fork():
        assert refusal(lambda: prefill.send("r", [0], 16, decode.address))
        assert refusal(lambda: decode.expect("r", [0], 16))
        assert refusal(lambda: incoming.finished)
        assert refusal(lambda: blocking(incoming.done()))
        assert refusal(lambda: blocking(out.abort()))
        assert refusal(lambda: Prefill(KVPool(spec, 1), transport="tcp", lane="put"))
        for options in ({}, {"lane": "put"}, {"transport": "tcp"}):
            with Prefill(KVPool(spec, 1), **options) as own, Decode(KVPool(spec, 1)) as own_decode:
                transfer(own, own_decode)
        sys.exit(0)
    assert os.wait()[1] == 0
    with incoming:
        with out:
            out.layer(0)
        blocking(incoming.done())
    transfer(prefill, decode)
print("both ended")
"""


def test_a_child_is_refused_its_parents_roles_and_can_make_its_own():
    ended = subprocess.run(
        [sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=DEADLINE
    )
    assert ended.stdout == "both ended\n", ended.stderr


def test_a_child_does_not_keep_the_ports_of_a_role_that_has_closed():
    data_port = free_port()
    pool = pdxfer.KVPool(pdxfer.KVSpec("test", 1, 1, 8), 1)
    context = multiprocessing.get_context("fork")
    started = context.Event()
    child = context.Process(target=lambda: (started.set(), time.sleep(DEADLINE)))
    with pdxfer.Decode(pool, data_ports=data_port) as decode:
        child.start()
    try:
        assert started.wait(DEADLINE)
        with pdxfer.Decode(pool, decode.address, data_ports=data_port) as again:
            assert again.address == decode.address
    finally:
        child.kill()
        child.join()
