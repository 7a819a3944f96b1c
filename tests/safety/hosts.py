"""Two hosts, each a process in a network namespace of its own, and the cables between them."""

import subprocess

from pdxfer.transport.control.auth import generate_key
from safety.ranks import DecodeRank, PrefillRank

PREFILL_IP, DECODE_IP = "192.0.2.1", "192.0.2.2"


def why_no_hosts():
    command = ["unshare", "--net", "--mount", "ip", "link", "add", "probe", "type", "veth"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stderr.strip()
    except OSError as error:
        return str(error)


class Hosts:
    """`fabric` joins them. `office` is a second network, on which nothing may listen."""

    def __init__(self, cluster, blocks=64):
        self.key = generate_key()
        self.prefill = cluster.spawn(PrefillRank, blocks=blocks)
        self.decode = cluster.spawn(DecodeRank, blocks=blocks)
        self.prefill.become_a_host()
        self.decode.become_a_host()
        for cable, network in (("office", "198.51.100"), ("fabric", "192.0.2")):
            self.prefill.run(
                f"ip link add {cable} type veth peer name {cable} netns {self.decode.pid}"
            )
            for number, host in enumerate((self.prefill, self.decode), 1):
                host.run(f"ip address add {network}.{number}/24 dev {cable}")
                host.run(f"ip link set {cable} up")
        for host in (self.prefill, self.decode):
            host.wait_for_carrier("fabric")

    def start_roles(self, prefill_options, decode_options):
        self.prefill.start_role(key=self.key, **prefill_options)
        return self.decode.start_role(f"{DECODE_IP}:0", key=self.key, **decode_options)

    def part(self):
        """Packets go to an address that nobody has, so neither side gets any error."""
        for host, other in ((self.prefill, DECODE_IP), (self.decode, PREFILL_IP)):
            host.run(f"ip neigh replace {other} lladdr 02:00:00:00:00:99 dev fabric nud permanent")

    def heal(self):
        for host, other in ((self.prefill, DECODE_IP), (self.decode, PREFILL_IP)):
            host.run(f"ip neigh delete {other} dev fabric")
