"""`make detection`: how soon each side notices that the other has gone, with default settings."""

import time
from concurrent.futures import ThreadPoolExecutor

from lanes import LANES

from pdxfer import PeerLost
from safety.cluster import SMALL, Cluster
from safety.hosts import Hosts, why_no_hosts
from safety.ranks import LAYERS

BUSY_SECONDS = 60


def begin_request(prefill, decode):
    decode.expect("r", SMALL)
    prefill.offer("r", SMALL, decode.address(), timeout=10 * BUSY_SECONDS)
    prefill.give("r", [0])
    decode.layer("r", 0)


def seconds_until_noticed(fault, *watchers):
    began = time.monotonic()
    fault()
    for watcher in watchers:
        while not (error := watcher.error("r")):
            assert time.monotonic() < began + 60, "it was never noticed"
            time.sleep(0.005)
        assert isinstance(error, PeerLost), error
    return time.monotonic() - began


def lose(lane, victim, how):
    with Cluster(lane) as cluster:
        ranks = {"prefill": cluster.prefill(), "decode": cluster.decode()}
        begin_request(*ranks.values())
        fault = getattr(ranks.pop(victim), how)
        return seconds_until_noticed(fault, *ranks.values())


def part(lane):
    with Cluster(lane) as cluster:
        hosts = Hosts(cluster)
        hosts.start_roles(cluster.options, {})
        begin_request(hosts.prefill, hosts.decode)
        return seconds_until_noticed(hosts.part, hosts.prefill, hosts.decode)


def keep_busy(lane, busy):
    with Cluster(lane) as cluster:
        ranks = {"prefill": cluster.prefill(), "decode": cluster.decode()}
        begin_request(*ranks.values())
        ranks[busy].begin("hold_the_gil", BUSY_SECONDS)(deadline=2 * BUSY_SECONDS)
        ranks["prefill"].give("r", LAYERS[1:])
        ranks["prefill"].outcome("r")
        ranks["decode"].receive("r")


def report(what, promised, seconds):
    print(f"{what}: {min(seconds):.2f} to {max(seconds):.2f} s in {len(seconds)} runs", flush=True)
    assert max(seconds) < promised, f"the promise is {promised} s"


def main():
    cases = [(lane, side) for lane in LANES for side in ("prefill", "decode")]
    report("A killed peer", 2, [lose(*case, "kill") for case in cases])
    # Threads, since these only wait.
    with ThreadPoolExecutor(len(cases)) as threads:
        report("A paused peer", 15, list(threads.map(lambda case: lose(*case, "pause"), cases)))
        if why := why_no_hosts():
            print(f"A partition: not run, for lack of network namespaces ({why})")
        else:
            report("A partition", 15, list(threads.map(part, ["put", "packed"])))
        list(threads.map(lambda case: keep_busy(*case), cases))
    print(f"A peer that held its GIL for {BUSY_SECONDS} s: all {len(cases)} requests completed")


if __name__ == "__main__":
    main()
