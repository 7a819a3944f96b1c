"""The feed of events, a local reset, and the counts of lookups."""

import random

import pytest
from cache_support import A, B, C, load, prompt, restore, save, small_cache, store
from hybrid_cache import RECURRENT, hybrid_cache, save_at

import pdxfer
from pdxfer.cache.storage import open_storage
from pdxfer.cache.tiered.hashing import page_keys


class Router:
    """Knows a cache from its events alone."""

    def __init__(self, cache):
        self.cache, self.pages = cache, {"host": {}, "storage": {}}

    def read(self):
        for event in self.cache.take_events():
            pages = self.pages[event.tier]
            if event.kind == "stored":
                pages[event.key] = event
            elif event.kind == "removed":
                pages.pop(event.key, None)
            else:
                pages.clear()
        return self

    def labelled(self, tier):
        return sorted((event.label, event.start) for event in self.pages[tier].values())


@pytest.mark.parametrize("reads_every", [1, 50])
@pytest.mark.parametrize("policy", ["write_through", "write_back"])
def test_the_contents_can_be_rebuilt_from_events(policy, reads_every, tmp_path):
    draw, prompts = random.Random(0), [prompt(64, seed) for seed in range(12)]
    keys = [key for tokens in prompts for key in page_keys(tokens, 16)]
    url = f"file://{tmp_path}?max_bytes=700KiB"
    with small_cache(9, url, events=True, write_policy=policy) as cache:
        router, section = Router(cache), cache._controller.sections[0]
        for step in range(1, 101):
            seed = draw.randrange(12)
            (load if draw.random() < 0.3 else save)(cache, prompts[seed], label=seed)
            if step == 30:
                cache.invalidate().result()
            if step % reads_every:
                continue
            cache.flush().result()
            router.read()
            for tier, there in (("host", section.in_host), ("storage", section.storage.exists)):
                actual = {key for key, has in zip(keys, there(keys), strict=True) if has}
                assert set(router.pages[tier]) == actual
                for event in router.pages[tier].values():
                    assert event.token_ids == prompts[event.label][event.start : event.start + 16]
        assert 0 < len(router.pages["storage"]) < len(keys)
        assert cache.stats()["evicted_pages"] > 9
        cache.reset().result()
        assert router.read().pages == {"host": {}, "storage": {}}


def test_a_shared_pool_reports_what_others_store_and_evict(tmp_path):
    name = str(tmp_path / "kv")
    with small_cache(4, shared=name, events=True) as ours, small_cache(4, shared=name) as theirs:
        router = Router(ours)
        save(ours, A, label="a")
        assert router.read().labelled("host") == [("a", at) for at in (0, 16, 32, 48)]
        save(theirs, B)
        assert set(router.read().pages["host"]) == set(page_keys(B, 16))


def test_events_say_which_tables_a_page_has():
    with hybrid_cache(RECURRENT, events=True) as cache:
        save_at(cache, 6)
        events = [(event.tables, event.start, event.token_ids) for event in cache.take_events()]
    assert events == [(("full",), 0, [0, 1, 2, 3]), (("full",), 4, [4, 5]), (("state",), 4, [4, 5])]


def test_events_are_opt_in():
    with small_cache(4) as cache, pytest.raises(pdxfer.InvalidState, match="events=True"):
        cache.take_events()


@pytest.mark.parametrize("shared", [False, True])
def test_a_reset_forgets_for_one_cache_and_the_others_keep_their_pages(shared, tmp_path):
    name, folder = str(tmp_path / "kv") if shared else None, tmp_path / "store"
    with small_cache(16, folder, shared=name) as ours, small_cache(16, shared=name) as theirs:
        save(ours, A)
        ours.flush().result()
        ours.reset("first")
        assert (load(ours, A), load(theirs, A)) == (0, 64 * shared)
        assert (save(ours, B), load(ours, B)) == (64, 64)
        ours.reset().result()
        assert load(ours, B) == 0
        with pytest.raises(pdxfer.InvalidArgument, match="new name"):
            ours.reset("first")
    assert restore(folder, A) == 64


def test_lookups_are_counted_by_tier_and_so_are_their_misses(tmp_path):
    store(tmp_path, A)
    with small_cache(16, open_storage(tmp_path)) as cache:
        save(cache, A[:16])
        assert cache.find(A).result() == (64, 48)
        assert cache.find(A, fetch=True).result() == (64, 48)
        assert cache.find(A).result() == (64, 0)
        assert cache.lookup(C).result() == 0
        stats = cache.stats()
    assert [stats[name] for name in ("lookups", "missed_lookups", "lookup_tokens")] == [4, 1, 256]
    assert (stats["lookup_host_tokens"], stats["lookup_storage_tokens"]) == (96, 96)
