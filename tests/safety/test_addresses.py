"""The data path works wherever the control path does, and listens on no other address."""

import pytest

from safety.cluster import SMALL, Cluster
from safety.hosts import why_no_hosts
from safety.ranks import DecodeRank, PrefillRank

# What `ip` is told on prefill's host and on decode's, and the address that each then has on the
# control connection. Each host has an eth0, and one cable joins the two.
NETWORKS = {
    "the second address of both interfaces": (
        ["address add 203.0.113.1/24 dev eth0", "address add 192.0.2.1/24 dev eth0"],
        ["address add 198.51.100.2/24 dev eth0", "address add 192.0.2.2/24 dev eth0"],
        "192.0.2.1",
        "192.0.2.2",
    ),
    "an alias": (
        ["address add 192.0.2.1/24 dev eth0"],
        ["address add 198.51.100.2/24 dev eth0", "address add 192.0.2.2/24 dev eth0 label eth0:1"],
        "192.0.2.1",
        "192.0.2.2",
    ),
    "IPv6 beside IPv4": (
        ["address add 203.0.113.1/24 dev eth0", "address add fd00::1/64 dev eth0 nodad"],
        ["address add 198.51.100.2/24 dev eth0", "address add fd00::2/64 dev eth0 nodad"],
        "fd00::1",
        "fd00::2",
    ),
    "routed addresses on lo, with several next hops": (
        [
            "address add 192.0.2.1/24 dev eth0",
            "address add 203.0.113.1/32 dev lo",
            "route add 203.0.113.2 src 203.0.113.1 nexthop via 192.0.2.2 nexthop via 192.0.2.3",
        ],
        [
            "address add 192.0.2.2/24 dev eth0",
            "address add 192.0.2.3/24 dev eth0",
            "address add 203.0.113.2/32 dev lo",
            "route add 203.0.113.1 via 192.0.2.1",
        ],
        "203.0.113.1",
        "203.0.113.2",
    ),
    "a bridge": (
        ["address add 192.0.2.1/24 dev eth0"],
        [
            "link add br0 up type bridge",
            "link set eth0 master br0",
            "address add 192.0.2.2/24 dev br0",
        ],
        "192.0.2.1",
        "192.0.2.2",
    ),
    "link-local IPv4": (
        ["address add 169.254.7.1/24 dev eth0"],
        ["address add 169.254.7.2/24 dev eth0"],
        "169.254.7.1",
        "169.254.7.2",
    ),
}


@pytest.fixture
def cluster():
    if why := why_no_hosts():
        pytest.skip(f"cannot make network namespaces: {why}")
    with Cluster() as made:
        yield made


def two_hosts(cluster, prefill_setup, decode_setup):
    prefill, decode = cluster.spawn(PrefillRank), cluster.spawn(DecodeRank)
    prefill.become_a_host()
    decode.become_a_host()
    prefill.run(f"ip link add eth0 type veth peer name eth0 netns {decode.pid}")
    for host in (prefill, decode):
        host.run("ip link set eth0 up")
    for host, commands in ((prefill, prefill_setup), (decode, decode_setup)):
        host.wait_for_carrier("eth0")
        for command in commands:
            host.run(f"ip {command}")
    return prefill, decode


def with_port(ip, port):
    return f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"


@pytest.mark.parametrize("network", NETWORKS)
def test_data_takes_the_addresses_of_the_control_connection(cluster, network):
    prefill_setup, decode_setup, prefill_ip, decode_ip = NETWORKS[network]
    prefill, decode = two_hosts(cluster, prefill_setup, decode_setup)
    for lane, ucx_port in (("packed", []), ("put", [prefill_ip])):
        prefill.start_role(lane=lane, insecure=True)
        address = decode.start_role(with_port(decode_ip, 0), insecure=True)
        decode.expect("r", SMALL)
        assert prefill.send("r", SMALL, address) == {lane}
        decode.receive("r")
        assert prefill.listening_on() == ucx_port
        assert decode.listening_on() == [decode_ip, decode_ip]
        for rank in (prefill, decode):
            rank.close_role()


def test_a_role_on_loopback_stays_there_when_lo_has_a_routed_address_first(cluster):
    """UCX by itself would listen on the routed one."""
    host = cluster.spawn(BothRoles)
    host.become_a_host()
    host.run("ip address flush dev lo")
    host.run("ip address add 203.0.113.2/32 dev lo scope host")
    host.run("ip address add 127.0.0.1/8 dev lo")
    assert host.connect_to_a_decode() == ["127.0.0.1"] * 3


class BothRoles(PrefillRank):
    async def connect_to_a_decode(self):
        decode = DecodeRank()
        self.start_role(transport="tcp", lane="put")
        await self.connect(decode.start_role("127.0.0.1:0"))
        return self.listening_on()
