"""The rig's fake layers. Each writes its cache as a function of the tokens so far, and checks
whatever a real layer of its kind would read.

`prefixes` has a number for each prefix of a request, of which those from `start` on are new.
"""

import math
from types import SimpleNamespace

import torch
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core import single_type_kv_cache_manager as managers

HEADS, WIDTH, WINDOW, CHUNK, RATIO = 4, 64, 24, 32, 4
STATE_GROUPS, STATE_WIDTH, HISTORY = 2, 8, 3
IS_032 = hasattr(kv, "FullAttentionSpec")
# By kind of attention, vLLM's name for it and its parameters.
_RULES = {
    "full": ("FullAttention", {}),
    "shared": ("FullAttention", {}),
    "compressed": ("FullAttention", {}),
    "window": ("SlidingWindow", {"sliding_window": WINDOW}),
    "chunked": ("ChunkedLocalAttention", {"attention_chunk_size": CHUNK}),
    "ring": ("CircularBuffer", {}),
}


def own_part(count, rank, tp):
    """A rank's heads or groups. They repeat where there are more ranks."""
    first = rank * count // tp
    return torch.arange(first, first + max(count // tp, 1))


def attention(total_heads=None, **fields):
    """Makes a stand-in for a model's attention module, with the children that vLLM's have."""

    def make(heads):
        parent = torch.nn.ModuleDict({"qkv_proj": torch.nn.Module(), "attn": torch.nn.Module()})
        parent.qkv_proj.total_num_kv_heads = total_heads
        parent.attn.get_attn_backend = lambda: SimpleNamespace(get_name=lambda: "FLASH_ATTN")
        vars(parent.attn).update({name: value(heads) for name, value in fields.items()})
        return parent

    return make


class Attention:
    """`kind` is a key of _RULES."""

    def __init__(self, number, rank, tp, block, kind):
        self.name = f"model.layers.{number}.self_attn.attn"
        self.heads = own_part(HEADS, rank, tp)
        self.page_bytes = len(self.heads) * block * WIDTH * 4
        self._number, self._block, self._kind = number, block, kind
        self._ratio = RATIO if kind == "compressed" else 1

    def group(self, names):
        shape = {"block_size": self._block, "num_kv_heads": len(self.heads)}
        shape |= {"head_size": WIDTH // 2, "dtype": torch.float32, "tokens_per_state": self._ratio}
        name, rule = _RULES[self._kind]
        if IS_032:
            return kv.KVCacheGroupSpec(names, getattr(kv, f"{name}Spec")(**shape, **rule))
        layer = getattr(managers, f"{name}Manager").layer_config(kv.AttentionSpec(**shape), **rule)
        return kv.KVCacheGroup.from_layers(dict.fromkeys(names, layer))

    def attach(self, memory, kernel_block):
        whole = memory.view(-1, len(self.heads), kernel_block, WIDTH)
        self.cache = whole[:, :, : kernel_block // self._ratio]

    def run(self, prefixes, ids, start):
        first = {
            "window": max(start - WINDOW + 1, 0),
            "chunked": start - start % CHUNK,
            "ring": start - start % RATIO,
        }.get(self._kind, 0)
        # A compressed row is written with the last of its tokens.
        tokens = torch.arange(first, len(prefixes))[self._ratio - 1 :: self._ratio]
        self._check(prefixes, ids, tokens[tokens < start])
        new = tokens[tokens >= start][-self._block if self._kind == "ring" else 0 :]
        blocks, rows = self._places(ids, new)
        self.cache[blocks, :, rows] = self._values(prefixes, new)

    def _check(self, prefixes, ids, tokens):
        blocks, rows = self._places(ids, tokens)
        is_right = torch.equal(self.cache[blocks, :, rows], self._values(prefixes, tokens))
        assert is_right, f"wrong KV in layer {self._number}"

    def _places(self, ids, tokens):
        positions = tokens // self._block * (self._kind != "ring")
        slots = (ids[positions] * self._block + tokens % self._block) // self._ratio
        return slots // self.cache.size(2), slots % self.cache.size(2)

    def _values(self, prefixes, tokens):
        by_head = prefixes[tokens, None] * 64 + self._number * 16 + self.heads
        return (by_head[..., None] + torch.arange(WIDTH)).float()


class Mamba2:
    """With vLLM's shapes: a convolution state of x, B and C, and then the recurrent state."""

    def __init__(self, number, rank, tp, block, conv_order="SD"):
        self.name = f"model.layers.{number}.mixer"
        heads, groups = own_part(HEADS, rank, tp), own_part(STATE_GROUPS, rank, tp)
        self.page_bytes = len(heads) * block * WIDTH * 4
        self._number, self._block = number, block
        parts = (heads, HEADS + groups, 2 * HEADS + groups)
        channels = (torch.cat(parts)[:, None] * STATE_WIDTH + torch.arange(STATE_WIDTH)).flatten()
        conv = channels + 1000 * torch.arange(HISTORY)[:, None]
        recurrent = 5000 + torch.arange(HEADS * STATE_WIDTH**2).view(HEADS, STATE_WIDTH, -1)[heads]
        self._states = conv.T if conv_order == "DS" else conv, recurrent
        self._pattern = torch.cat([state.flatten() for state in self._states])

    def group(self, names):
        shape = {"block_size": self._block, "page_size_padded": self.page_bytes}
        shape |= {"shapes": tuple(tuple(state.shape) for state in self._states)}
        shape |= {"dtypes": (torch.float32,) * 2}
        if IS_032:
            return kv.KVCacheGroupSpec(names, kv.MambaSpec(**shape, mamba_cache_mode="align"))
        spec = kv.MambaSpec(**shape)
        layer = managers.MambaManager.layer_config(spec, enable_prefix_caching=True)
        return kv.KVCacheGroup.from_layers(dict.fromkeys(names, layer))

    def attach(self, memory, kernel_block):
        self._pages = memory.view(-1, self.page_bytes // 4)[:, : len(self._pattern)]
        self.cache = memory.view(torch.int8).view(-1, 1, 1, self.page_bytes)

    def run(self, prefixes, ids, start):
        def block_after(tokens):
            return ids[math.ceil(tokens / self._block) - 1]

        def state_after(tokens):
            return (prefixes[tokens - 1] * 64 + self._number + self._pattern).float()

        if start:
            found = self._pages[block_after(start)]
            assert torch.equal(found, state_after(start)), f"wrong state in layer {self._number}"
        self._pages[block_after(len(prefixes))] = state_after(len(prefixes))
