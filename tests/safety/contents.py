"""Known bytes for a pool, so that each wrong or late one shows."""

import functools
import zlib

import numpy as np

# Both are odd, and every word of a request is even.
CANARY = 0xCA9A41E5
"""In decode's blocks that no request holds."""
POISON = 0xDEADBEEF
"""In prefill's blocks once their request has let them go."""


class Contents:
    """A request's words depend on its name, layer, tensor, head and token, and on no geometry."""

    def __init__(self, pool):
        self._tensors, self._states = {}, set()
        for layer in pool.layers:
            for tensor in pool.spec.layer(layer).tensors:
                held = pool.layer(layer)[tensor.name].numpy()
                words = held.view(np.uint32).reshape(*held.shape[:3], -1)
                heads = np.array(pool.shard.heads_of(tensor), np.uint32)[:, None, None]
                place = heads * 40503 + np.arange(words.shape[3], dtype=np.uint32)
                place += zlib.crc32(f"{layer} {tensor.name}".encode())
                self._tensors[layer, tensor.name] = words, place * 2
                if tensor.rows:
                    self._states.add((layer, tensor.name))

    def paint(self, ids, word):
        for words, _ in self._tensors.values():
            words[ids] = word

    def count(self, ids, word):
        return sum(np.count_nonzero(words[ids] == word) for words, _ in self._tensors.values())

    def is_all(self, ids, word):
        return all((words[ids] == word).all() for words, _ in self._tensors.values())

    def fill(self, ids, name):
        for words, place in self._tensors.values():
            words[ids] = _by_row(len(ids), words.shape[2], name) + place

    def wrong(self, ids, name, tokens, layer=None):
        """The tensors that are not the request's.

        Rows past its end must still be canaries, and so must the blocks before that of a state.
        """
        found = []
        for key, (words, place) in self._tensors.items():
            if layer in (None, key[0]):
                rows = words.shape[2]
                expected = _by_row(len(ids), rows, name) + place
                if key in self._states:
                    expected[:-1] = CANARY
                else:
                    expected[-1, :, tokens - (len(ids) - 1) * rows :] = CANARY
                if not np.array_equal(words[ids], expected):
                    found.append(key)
        return found


@functools.lru_cache(maxsize=4)  # A request's tensors have few different heights.
def _by_row(blocks, block_rows, name):
    rows = np.arange(blocks * block_rows, dtype=np.uint32)
    return ((rows * 2654435761 + zlib.crc32(name.encode())) * 2).reshape(blocks, 1, -1, 1)
