"""Two hosts as network namespaces."""

import re
import time

import pytest
from children import eventually

from pdxfer import PeerLost, Quarantined
from safety.cluster import LARGE, LARGE_POOL, SHORT_PEER_TIMEOUT, SMALL, Cluster
from safety.hosts import DECODE_IP, PREFILL_IP, Hosts, why_no_hosts
from safety.ranks import LAYERS

pytestmark = pytest.mark.slow

PATIENT, HASTY = {"peer_timeout": 3600}, {"peer_timeout": SHORT_PEER_TIMEOUT}


@pytest.fixture(params=["put", "packed"])
def cluster(request):
    """The transport stays at "auto", which has to find out that the peer is elsewhere."""
    if why := why_no_hosts():
        pytest.skip(f"cannot make network namespaces: {why}")
    with Cluster(request.param) as made:
        yield made


def part_in_mid_request(hosts, address):
    hosts.decode.expect("r", LARGE)
    hosts.prefill.offer("r", LARGE, address)
    hosts.prefill.give("r", [0])
    hosts.decode.layer("r", 0)
    hosts.part()
    hosts.prefill.give("r", LAYERS[1:])


@pytest.mark.parametrize("listen", [DECODE_IP, "0.0.0.0"])
def test_ucx_listens_only_on_the_interface_in_use_and_only_for_puts(cluster, listen):
    hosts = Hosts(cluster)
    prefill, decode = hosts.prefill, hosts.decode
    prefill.start_role(**cluster.options)
    port = decode.start_role(f"{listen}:0", insecure=True).rpartition(":")[2]
    decode.expect("r", SMALL)
    assert prefill.send("r", SMALL, f"{DECODE_IP}:{port}") == {cluster.lane}
    decode.receive("r")
    puts = cluster.lane == "put"
    assert prefill.listening_on() == ([PREFILL_IP] if puts else [])
    assert decode.listening_on() == sorted([listen, DECODE_IP if puts else listen])


def test_ucx_net_devices_moves_the_data_to_another_interface(cluster):
    hosts = Hosts(cluster)
    for host in (hosts.prefill, hosts.decode):
        host.set_variable("UCX_NET_DEVICES", "office")
    hosts.start_roles(cluster.options, {})
    cluster.check_usable(hosts.prefill, hosts.decode)
    assert hosts.decode.listening_on() == [DECODE_IP, "198.51.100.2"]


@pytest.mark.parametrize("cluster", ["packed"], indirect=True)
def test_a_data_port_that_falls_silent_loses_its_peer_although_the_control_port_answers(cluster):
    """As when NAT forgets the connections. The next request connects again."""
    hosts = Hosts(cluster)
    prefill, decode = hosts.prefill, hosts.decode
    address = hosts.start_roles(cluster.options | HASTY, HASTY | {"data_ports": 9900})
    cluster.check_usable(prefill, decode)
    decode.run("ip rule add ipproto tcp sport 9900 blackhole")
    eventually(lambda: not prefill.is_connected(address), "prefill notices")
    decode.run("ip rule delete ipproto tcp sport 9900 blackhole")
    cluster.check_usable(prefill, decode)


def test_a_short_partition_loses_nothing(cluster):
    hosts = Hosts(cluster, LARGE_POOL)
    part_in_mid_request(hosts, hosts.start_roles(cluster.options | PATIENT, PATIENT))
    time.sleep(0.5)
    assert not hosts.decode.has_bytes_of("r", 1)
    hosts.heal()
    hosts.prefill.outcome("r")
    hosts.decode.receive("r")


def test_a_writer_that_decode_has_cut_off_writes_nothing_when_the_partition_heals(cluster):
    hosts = Hosts(cluster, LARGE_POOL)
    prefill, decode = hosts.prefill, hosts.decode
    part_in_mid_request(hosts, hosts.start_roles(cluster.options | PATIENT, HASTY))
    with pytest.raises(PeerLost, match=f"pid {prefill.pid}"):
        decode.receive("r")
    assert prefill.error("r") is None, "its bytes are still on their way"
    hosts.heal()
    eventually(lambda: prefill.error("r"), "prefill learns that it was cut off")
    with pytest.raises(PeerLost):
        prefill.outcome("r")
    cluster.check_usable(prefill, decode)


def test_prefill_gives_up_on_a_decode_that_it_cannot_reach(cluster):
    hosts = Hosts(cluster, LARGE_POOL)
    prefill, decode = hosts.prefill, hosts.decode
    address = hosts.start_roles(cluster.options | HASTY, PATIENT)
    part_in_mid_request(hosts, address)
    with pytest.raises(PeerLost, match=re.escape(f"decode at {address}")):
        prefill.outcome("r")
    if cluster.one_sided:  # prefill's kernel has bytes that it may yet deliver
        with pytest.raises(Quarantined):
            decode.release_blocks("r", timeout=0.1)
    hosts.heal()
    decode.release_blocks("r")
    cluster.check_usable(prefill, decode)
