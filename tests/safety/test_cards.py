"""What a link is on real verbs, and what it costs. `make rdma-check` runs these."""

import contextlib
import re
from pathlib import Path

import pytest
from lanes import OVER_RDMA

import pdxfer
from pdxfer.transport.data import ends, rdma
from pdxfer.transport.data.local_socket import LocalSocket
from pdxfer.unavailable import Unavailable
from pdxfer.waiting import blocking

pytestmark = pytest.mark.skipif(not OVER_RDMA, reason="needs verbs, as in `make rdma-check`")

SPEC = pdxfer.KVSpec("m", layers=2, kv_heads=2, head_dim=128)


@pytest.fixture(autouse=True)
def as_if_on_two_hosts(monkeypatch):
    """Only this is a FAKE: the roles do not find that they share a host."""
    monkeypatch.setattr(LocalSocket, "reach", lambda _rendezvous: None)
    monkeypatch.setattr(ends, "wants_cards", lambda *_: True)


def pool():
    return pdxfer.KVPool(SPEC, 4)


def transfer(prefill, decode):
    for layer in prefill.pool.layers:
        prefill.pool.layer(layer)["k"].fill_(7)
    with decode.expect("r", [2], 16) as incoming:
        with prefill.send("r", [1], 16, to=[decode.address]) as out:
            for layer in prefill.pool.layers:
                out.layer(layer)
        blocking(incoming.done())
        assert (decode.pool.layer(1)["k"][2] == 7).all()
    return list(out.stats.lanes)


def path_of(role):
    (path,) = role.stats()["paths"].values()
    return path


def test_both_sides_show_the_card(caplog):
    with pdxfer.Decode(pool()) as decode, pdxfer.Prefill(pool()) as prefill:
        assert transfer(prefill, decode) == ["put"]
        for path in map(path_of, (prefill, decode)):
            print(path)
            assert path["medium"] == "rdma"
            assert {name.partition("/")[2] for name in path["transports"]} & {*rdma.active_ports()}
    assert "not RDMA" not in caplog.text


@pytest.mark.parametrize("without", ["prefill", "decode"])
def test_a_peer_with_no_card_is_reached_by_tcp_with_a_warning(caplog, without):
    with pdxfer.Decode(pool()) as decode, pdxfer.Prefill(pool()) as prefill:
        bare = {"prefill": prefill, "decode": decode}[without]
        contexts = bare._peers.links.contexts
        contexts.ports, contexts.has_card = Unavailable("its card was taken away"), False
        assert transfer(prefill, decode) == ["packed"]
        assert path_of(prefill)["medium"] == path_of(decode)["medium"] == "tcp"
    warning = rf"path to {without} at .* is tcp .* not RDMA, because the peer has no card"
    print(caplog.text)
    assert re.search(warning, caplog.text)


def test_a_role_that_requires_rdma_fails_at_its_start_without_it():
    with pytest.raises(pdxfer.Unsupported, match=r"transport='rdma' is not possible.*absent:1"):
        pdxfer.Decode(pool(), transport="rdma", devices=["absent:1"])


def test_a_peer_pins_a_few_mib():
    def pinned_mib():
        return int(re.search(r"VmPin:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    with contextlib.ExitStack() as roles:
        decode = roles.enter_context(pdxfer.Decode(pool(), transport="rdma"))
        before = pinned_mib()
        for _ in range(2):
            blocking(roles.enter_context(pdxfer.Prefill(pool())).connect(decode.address))
        each_end = (pinned_mib() - before) / 4
        print(f"Each end of a link pins {each_end:.1f} MiB.")
        assert 4 <= each_end < 12  # The ring alone has 4.
