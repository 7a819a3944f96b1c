"""The adaptive policy beside least-recently-used and the optimum, on seeded synthetic traffic."""

import itertools
import json
import random

import pytest
from cache_support import open_cache
from programs import invoke

from pdxfer import KVPool, KVSpec
from pdxfer.cache.tiered.replay import index_hits, most_hits, read_trace


class Traffic:
    """Each method gives requests, as lists of page numbers."""

    def __init__(self):
        self.draw, self._numbers = random.Random(0), itertools.count()

    def new(self, least, most):
        return list(itertools.islice(self._numbers, self.draw.randint(least, most)))

    def agents(self):
        """Twenty at a time, which come back at once with a little more, and then never again."""
        system = self.new(4, 4)
        live = [system + self.new(2, 20) for _ in range(20)]
        for _ in range(2000):
            agent = self.draw.randrange(20)
            live[agent] = live[agent] + self.new(1, 4)
            yield live[agent]
            if len(live[agent]) > self.draw.randint(20, 200):
                live[agent] = system + self.new(2, 20)

    def system_prompt(self):
        system = self.new(30, 30)
        return (system + self.new(1, 20) for _ in range(2000))

    def documents(self):
        """A few are asked about often, and most seldom."""
        documents = [self.new(2, 30) for _ in range(1000)]
        chosen = self.draw.choices(documents, [1 / rank for rank in range(1, 1001)], k=2000)
        return (document + self.new(1, 1) for document in chosen)

    def shifting(self):
        return itertools.chain(self.documents(), self.agents())


def write_trace(path, requests):
    path.write_text("".join(json.dumps({"hash_ids": ids}) + "\n" for ids in requests))
    return path


@pytest.mark.parametrize(
    ("kind", "least_gain"),
    [("agents", -0.01), ("system_prompt", -0.01), ("shifting", -0.01), ("documents", 0.02)],
)
def test_adaptive_keeps_up_with_lru_and_gains_where_it_can(kind, least_gain, tmp_path):
    trace = read_trace(write_trace(tmp_path / "trace", getattr(Traffic(), kind)()))
    for pages in (400, 1000):
        adaptive, lru = (index_hits(trace, pages, learns=learns) for learns in (True, False))
        assert (adaptive - lru) / sum(map(len, trace)) >= least_gain
        assert max(adaptive, lru) <= most_hits(trace, pages)


@pytest.mark.parametrize(("eviction", "shared"), [("lru", False), ("adaptive", True)])
def test_a_replay_gives_the_hits_of_the_real_cache(eviction, shared, tmp_path):
    requests = list(Traffic().documents())[:600]
    trace = read_trace(write_trace(tmp_path / "trace", requests))
    pool, hits = KVPool(KVSpec("m", 1, 1, 1, block_size=1), 200), 0
    name = str(tmp_path / "kv") if shared else None
    with open_cache(pool, ratio=1, eviction=eviction, shared=name) as cache:
        for tokens in requests:
            hits += cache.load(tokens, range(200)).result()
            cache.save(tokens, range(200)).result()
    # The two hash their keys differently, which changes what the policy happens to sample.
    replayed = index_hits(trace, 200, learns=eviction == "adaptive")
    assert hits == pytest.approx(replayed, rel=0.05 if eviction == "adaptive" else 0)
    assert (hits > 1.1 * index_hits(trace, 200, learns=False)) == (eviction == "adaptive")


def test_the_command_shows_a_table_and_a_chart(tmp_path):
    path = write_trace(tmp_path / "trace", [[1, 2], [3, 4], [5, 6], [1, 2]])
    rows = json.loads(invoke("cache", "replay", path, "--pages=2", "--pages=6", "--json").stdout)
    assert [(row["pages"], row["lru"], row["optimum"]) for row in rows] == [
        (2, 0, 0.25),
        (6, 0.25, 0.25),
    ]
    shown = invoke("cache", "replay", path).stdout
    assert "4 requests" in shown
    assert "█" in shown


@pytest.mark.parametrize("text", ["", "[", '{"hash_ids": ["a"]}', "7"])
def test_a_bad_trace_is_refused(text, tmp_path):
    (path := tmp_path / "trace").write_text(text)
    with pytest.raises(ValueError, match=r"hash_ids|no pages"):
        read_trace(path)
