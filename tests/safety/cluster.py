"""The processes of one test, on one lane."""

from children import Remote
from lanes import LANES, OVER_RDMA

from safety.ranks import SPEC, DecodeRank, PrefillRank

# In tokens. A large request has 26 MB, which is more than a link ever has in flight.
SMALL, LARGE = 40, 1024 if OVER_RDMA else 6144
LARGE_POOL = SPEC.blocks_for(LARGE) + 32
SHORT_PEER_TIMEOUT = 20 if OVER_RDMA else 3


class Cluster:
    def __init__(self, lane=None):
        self.options = LANES[lane] if lane else {}
        self.lane = self.options.get("lane", "mapped")
        self.one_sided = self.lane != "packed"
        self.is_network = "transport" in self.options
        self._remotes = []

    def spawn(self, kind, **arguments):
        self._remotes.append(Remote(kind, **arguments))
        return self._remotes[-1]

    def start(self, kind, blocks=64, shard=None, spec=SPEC, **options):
        rank = self.spawn(kind, blocks=blocks, shard=shard, spec=spec)
        rank.start_role(**self.options | options)
        return rank

    def prefill(self, blocks=64, **options):
        return self.start(PrefillRank, blocks, **options)

    def decode(self, blocks=64, **options):
        return self.start(DecodeRank, blocks, **options)

    def check_usable(self, prefill, decode):
        """A new request works, on the lane under test. Nothing was written late, or has leaked."""
        decode.expect("afterwards", SMALL)
        assert prefill.send("afterwards", SMALL, decode.address()) == {self.lane}
        decode.receive("afterwards")
        decode.audit()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        try:
            for remote in self._remotes:
                if remote.is_alive:
                    remote.resume()
                    assert not remote.bugs()
                else:
                    assert remote.exit_code == -9, "a process died, and was not killed"
        finally:
            for remote in self._remotes:
                remote.kill()
