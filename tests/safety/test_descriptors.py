"""At the limit on open files a role refuses the next peer, and goes on with those that it has."""

import contextlib
import os
import resource

import pytest
from children import eventually

import pdxfer
from pdxfer.transport.control.addresses import Address
from safety.cluster import SMALL, Cluster
from safety.ranks import DecodeRank, PrefillRank


class Starved:
    def leave_only(self, spare):
        self._hoard = []
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
        with contextlib.suppress(OSError):
            while True:
                self._hoard.append(os.dup(0))
        for _ in range(spare):
            os.close(self._hoard.pop())

    def give_back(self):
        while self._hoard:
            os.close(self._hoard.pop())


class StarvedPrefill(Starved, PrefillRank):
    def close_link_while_starved(self, address):
        """The control connection stays, since closing it would free descriptors in time."""
        peers = self.role._peers
        peer = peers.dialled(Address.parse(address))
        self.leave_only(0)
        with peers.reactor.lock:
            peers.links.cut(peer)
        eventually(lambda: not peer.link, "the link closes")
        self.give_back()


class StarvedDecode(Starved, DecodeRank):
    pass


@pytest.fixture(params=["mapped", "tcp-put", "tcp-packed"])
def cluster(request):
    with Cluster(request.param) as made:
        yield made


def test_a_role_that_dials_refuses_one_peer_and_goes_on(cluster):
    prefill, old, new = cluster.start(StarvedPrefill), cluster.decode(), cluster.decode()
    cluster.check_usable(prefill, old)
    for spare in (0, 1, 5, 12, 30):
        prefill.leave_only(spare)
        with pytest.raises(pdxfer.Overloaded, match=r"may have 256\. Raise `ulimit -n`"):
            prefill.connect(new.address())
        cluster.check_usable(prefill, old)
        prefill.give_back()
    prefill.leave_only(58)
    cluster.check_usable(prefill, new)


def test_a_role_without_any_descriptor_drops_a_peer_and_closes(cluster):
    prefill, first, second = cluster.start(StarvedPrefill), cluster.decode(), cluster.decode()
    for decode in (first, second):
        cluster.check_usable(prefill, decode)
    prefill.close_link_while_starved(first.address())
    cluster.check_usable(prefill, second)
    prefill.leave_only(0)
    prefill.close_role()


def test_a_role_that_listens_refuses_one_peer_and_goes_on(cluster):
    decode = cluster.spawn(StarvedDecode)
    address = decode.start_role("127.0.0.1:0", **cluster.options)
    old, new = cluster.prefill(), cluster.prefill()
    cluster.check_usable(old, decode)
    for spare in (1, 5, 12, 30):
        decode.leave_only(spare)
        with pytest.raises(pdxfer.Overloaded, match="ulimit -n"):
            new.send("r", SMALL, address)
        cluster.check_usable(old, decode)
        decode.give_back()
    cluster.check_usable(new, decode)


def test_a_role_is_not_made_without_room():
    with Cluster() as cluster:
        prefill = cluster.spawn(StarvedPrefill)
        prefill.leave_only(6)
        with pytest.raises(pdxfer.Overloaded, match="no room for a prefill"):
            prefill.start_role()


def test_a_peer_keeps_at_most_nine_descriptors(cluster):
    prefill, first, second = cluster.prefill(), cluster.decode(), cluster.decode()
    cluster.check_usable(prefill, first)
    before = prefill.usage()[2]
    cluster.check_usable(prefill, second)
    assert 0 < prefill.usage()[2] - before <= 9
