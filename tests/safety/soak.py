"""`make soak`: 4 prefills and 2 decodes under load, with random aborts, pauses and kills."""

import argparse
import itertools
import random
import time
from collections import Counter

from children import DEADLINE, eventually
from lanes import LANES

from safety.cluster import Cluster
from safety.soak_ranks import HYBRID, BusyDecode, BusyPrefill

PEER_TIMEOUT = 3
# The lanes that each prefill takes in turn as it restarts. Those with one are never killed, and
# neither is the first decode, so that a leak has the whole run to show.
PREFILL_LANES = (["mapped"], ["tcp-packed"], ["put", "packed"], ["tcp-put", "tcp-packed"])
MOST_GROWTH = 8 << 20


class Soak:
    def __init__(self, cluster, seed):
        self._cluster, self._random = cluster, random.Random(seed)
        self._lanes = [itertools.cycle(lanes) for lanes in PREFILL_LANES]
        self.tally = Counter()
        self.prefills = [self._start_prefill(at) for at in range(len(PREFILL_LANES))]
        self.decodes = [self._start_decode("127.0.0.1:0") for _ in range(2)]
        self.addresses = [decode.address() for decode in self.decodes]
        self.survivors = {
            "decode": self.decodes[0],
            "prefill, mapped": self.prefills[0],
            "prefill, tcp": self.prefills[1],
        }

    def run_round(self, requests, faults):
        """Returns each survivor's memory, threads and descriptors, once all is at rest."""
        each = -(-requests // len(self.prefills))
        loads = [self._load(prefill, each) for prefill in self.prefills]
        for fault in faults:
            time.sleep(self._random.uniform(0, 0.4))
            self.tally[fault] += 1
            if fault == "prefill killed":
                at = self._random.choice([2, 3])
                self._kill(self.prefills[at])
                self.prefills[at] = self._start_prefill(at)
                loads[at] = self._load(self.prefills[at], each)
            elif fault == "decode killed":
                self._kill(self.decodes[1])
                self.decodes[1] = self._start_decode(self.addresses[1])
            else:
                rank = self._random.choice(self.prefills + self.decodes)
                rank.pause()
                long = fault == "paused until dropped"
                time.sleep(PEER_TIMEOUT if long else self._random.uniform(0.05, 0.4))
                rank.resume()
        for load in loads:
            self.tally += load(deadline=10 * DEADLINE)
        for prefill in self.prefills:
            prefill.reach(self.addresses)
        for decode in self.decodes:
            eventually(decode.is_idle, "every request of a decode ends")
            self.tally += decode.take_stock()
        time.sleep(0.5)  # for the threads and sockets of peers that have gone
        return {name: rank.usage() for name, rank in self.survivors.items()}

    def _load(self, prefill, requests):
        return prefill.begin("load", requests, self.addresses, self._random.getrandbits(32))

    def _kill(self, rank):
        if self._random.random() < 0.5:  # so that it leaves requests in quarantine
            rank.pause()
            time.sleep(0.2)
        rank.kill()

    def _start_prefill(self, at):
        options = LANES[next(self._lanes[at])]
        return self._cluster.start(BusyPrefill, spec=HYBRID, peer_timeout=PEER_TIMEOUT, **options)

    def _start_decode(self, listen):
        return self._cluster.start(
            BusyDecode, 1024, spec=HYBRID, listen=listen, peer_timeout=PEER_TIMEOUT
        )


def soak(requests, rounds, seed):
    """Returns the tally, and the survivors' usage after each round."""
    shuffler, usages = random.Random(seed), []
    faults = ["prefill killed", "decode killed", "paused until dropped", *["paused"] * 3]
    with Cluster() as cluster:
        run = Soak(cluster, seed)
        for number in range(rounds):
            usages.append(run.run_round(requests // rounds, shuffler.sample(faults, len(faults))))
            now = "; ".join(f"{name}: {show(usage)}" for name, usage in usages[-1].items())
            print(f"{number + 1}/{rounds} {now}", flush=True)
    return run.tally, usages


def show(usage):
    memory, threads, descriptors = usage
    return f"{memory / 2**20:.1f} MiB, {threads} threads, {descriptors} fds"


def grown(usages):
    """Compares the last quarter of the run with the second. The first fills caches and queues."""
    quarter = max(len(usages) // 4, 1)
    early, late = usages[quarter : 2 * quarter], usages[-quarter:]
    return [
        f"{name}'s {what}"
        for name in usages[0]
        for at, (what, most) in enumerate((("memory", MOST_GROWTH), ("threads", 0), ("fds", 0)))
        if min(one[name][at] for one in late) > max(one[name][at] for one in early) + most
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments, began = parser.parse_args(), time.monotonic()
    tally, usages = soak(arguments.requests, arguments.rounds, arguments.seed)
    for what, count in sorted(tally.items()):
        print(f"{count:9,} {what}")
    print(f"No wrong byte, late write, leaked block or hang in {time.monotonic() - began:.0f} s.")
    if leaks := grown(usages):
        raise SystemExit(f"These grew: {', '.join(leaks)}.")
    print("Memory, threads and descriptors stayed flat.")


if __name__ == "__main__":
    main()
