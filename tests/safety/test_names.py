"""Peers that are dialled by name, and addresses at which nobody listens."""

import socket
from pathlib import Path

import pytest
from children import eventually

import pdxfer
from safety.cluster import SMALL, Cluster
from safety.hosts import why_no_hosts
from safety.ranks import DecodeRank, PrefillRank

pytestmark = pytest.mark.slow

NAME, PORT = "decode-0.kv.test", 9881
ADDRESS = f"{NAME}:{PORT}"
# Packets to this address leave by a cable with nobody at its end, as when a pod has gone.
SILENT = "192.0.2.9"


class Site(PrefillRank):
    """A prefill and its decodes on a host of their own, where names come from one file."""

    def isolate(self, folder):
        self.become_a_host()
        self._hosts = Path(folder, "hosts")
        self._hosts.touch()
        Path(folder, "nsswitch.conf").write_text("hosts: files\n")
        Path(folder, "host.conf").write_text("multi on\n")
        for name in ("hosts", "nsswitch.conf", "host.conf"):
            self.run(f"mount --bind {folder}/{name} /etc/{name}")
        for command in (
            "link add dead up type veth peer name end",
            "link set end up",
            "address add 192.0.2.1/24 dev dead",
            f"neigh add {SILENT} lladdr 02:00:00:00:00:99 dev dead",
        ):
            self.run(f"ip {command}")

    def name(self, *ips):
        self._hosts.write_text("".join(f"{ip} {NAME}\n" for ip in ips))

    def start_decode(self, ip):
        self._decode = DecodeRank()
        self._decode.start_role(f"[{ip}]:{PORT}" if ":" in ip else f"{ip}:{PORT}")

    async def stop_decode(self):
        await self._decode.close_role()

    async def deliver(self, name):
        self._decode.expect(name, SMALL)
        self.leave(name, self.pool.layers)
        await self._decode.receive(name)
        await self.outcome(name)


@pytest.fixture
def cluster():
    with Cluster() as made:
        yield made


@pytest.fixture
def site(cluster, tmp_path):
    if why := why_no_hosts():
        pytest.skip(f"cannot make network namespaces: {why}")
    made = cluster.spawn(Site)
    made.isolate(str(tmp_path))
    return made


@pytest.mark.parametrize("ip", ["127.0.0.2", "::1"])
def test_a_request_waits_for_a_name_to_appear(site, ip):
    site.start_role()
    site.start_decode(ip)
    site.offer("early", SMALL, ADDRESS)
    with pytest.raises(pdxfer.PeerUnreachable):
        site.connect(ADDRESS, 0.3)
    site.name(ip)
    site.deliver("early")


@pytest.mark.parametrize("stale", ["127.0.0.2", SILENT])
@pytest.mark.parametrize("new", ["127.0.0.3", "::1"])
def test_a_request_finds_a_peer_that_restarts_at_another_address(site, stale, new):
    site.start_role()
    site.start_decode("127.0.0.2")
    site.name("127.0.0.2")
    site.offer("before", SMALL, ADDRESS)
    site.deliver("before")
    site.stop_decode()
    eventually(lambda: not site.is_connected(ADDRESS), "the loss is noticed")
    site.name(stale)
    site.offer("meanwhile", SMALL, ADDRESS)
    with pytest.raises(pdxfer.PeerUnreachable):
        site.connect(ADDRESS, 0.3)
    site.start_decode(new)
    site.name(new)
    site.deliver("meanwhile")


def test_each_address_of_a_name_is_tried(site):
    site.start_role()
    site.start_decode("::1")
    site.name("127.0.0.2", SILENT, "::1")
    site.offer("r", SMALL, ADDRESS)
    site.deliver("r")


def test_refused_timeout_ends_the_wait_for_an_unknown_name(site):
    site.start_role(refused_timeout=0.1)
    with pytest.raises(pdxfer.PeerUnreachable, match=rf"{NAME}.* has had no address"):
        site.send("r", SMALL, ADDRESS)


def test_refused_timeout_ends_the_wait_at_a_closed_port_and_a_later_request_dials_again(cluster):
    prefill, decode = cluster.prefill(refused_timeout=0.1), cluster.spawn(DecodeRank)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(pdxfer.PeerUnreachable, match=r"has refused connections for 0\.1 s"):
            prefill.send("r", SMALL, address)
    decode.start_role(address)
    cluster.check_usable(prefill, decode)
