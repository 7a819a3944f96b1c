"""SGLang's real pools for each kind of model, and where a request's values lie in them.

The places are worked out here from the pools' own tensors, with no help from pdxfer.
"""

import zlib
from dataclasses import dataclass

import torch
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateDType, Mamba2StateShape
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.memory_pool import (
    DSATokenToKVPool,
    HybridLinearKVPool,
    HybridReqToTokenPool,
    MHATokenToKVPool,
    MLATokenToKVPool,
    ReqToTokenPool,
)
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

LAYERS, HEADS, REQUESTS, WINDOW = 4, 4, 8, 10
ON_CPU = {"device": "cpu", "enable_memory_saver": False}


@dataclass
class Part:
    """A request's `rows` of one tensor. `heads` is this rank's share of the second axis."""

    name: str
    tensor: torch.Tensor
    rows: torch.Tensor
    last_tokens: torch.Tensor
    """The last token that each row covers, which says in which chunk it is computed."""
    heads: list[int] | None = None
    first_needed: int = 0

    def values(self, seed):
        """Bytes that depend on the request, the tensor, the row and the model's head."""
        shape = [len(self.rows), *self.tensor.view(torch.uint8).shape[1:]]
        if self.heads:
            shape[1] = 128
        random = torch.Generator().manual_seed(zlib.crc32(f"{seed} {self.name}".encode()))
        values = torch.randint(1, 256, shape, generator=random, dtype=torch.uint8)
        return values[:, self.heads] if self.heads else values


@dataclass
class Mha:
    tp_rank: int
    tp_size: int
    layers: range
    page: int
    draft: bool = False
    """Whether it has a draft of one MHA layer."""
    dtype: torch.dtype = torch.bfloat16

    def __post_init__(self):
        self.pages = 96 if self.page < 64 else 16
        self.size = self.pages * self.page
        self.requests = ReqToTokenPool(REQUESTS, 2048, **ON_CPU)
        self.pool = self.make_pool()
        self.allocator = self.make_allocator()
        self.draft_pool = self.mha_pool(range(1)) if self.draft else None

    def make_pool(self):
        return self.mha_pool(self.layers)

    def make_allocator(self):
        return PagedTokenToKVPoolAllocator(
            self.size, self.page, self.dtype, "cpu", self.pool, need_sort=False
        )

    def parts(self, row, slots):
        own = self.own_parts(row, slots)
        return own + (self.kv_parts(self.draft_pool, ["draft"], slots) if self.draft else [])

    def own_parts(self, row, slots):
        return self.kv_parts(self.pool, self.layers, slots)

    def share(self, heads, first=0):
        start = first + self.tp_rank * heads // self.tp_size
        return list(range(start, start + max(heads // self.tp_size, 1)))

    def mha_pool(self, layers):
        shape = len(self.share(HEADS)), 8, len(layers)
        return MHATokenToKVPool(self.size, self.page, self.dtype, *shape, **self.stage(layers))

    def stage(self, layers):
        return {"start_layer": layers.start, "end_layer": layers.stop, **ON_CPU}

    def kv_parts(self, pool, layers, slots, **more):
        tokens = torch.arange(len(slots))
        return [
            Part(f"{name} {layer}", tensor, slots, tokens, self.share(HEADS), **more)
            for name, tensors in (("k", pool.k_buffer), ("v", pool.v_buffer))
            for layer, tensor in zip(layers, tensors, strict=True)
        ]

    def page_parts(self, name, tensors, slots, **more):
        """For tensors with a row for each page."""
        starts = torch.arange(0, len(slots), self.page)
        last_tokens = (starts + self.page).clamp(max=len(slots)) - 1
        return [
            Part(f"{name} {at}", tensor, slots[starts] // self.page, last_tokens, **more)
            for at, tensor in tensors
            if len(tensor)
        ]

    def state_part(self, name, tensor, row, slots, heads=None):
        return Part(name, tensor, torch.tensor([row]), torch.tensor([len(slots) - 1]), heads)


class Mla(Mha):
    def make_pool(self):
        shape = 16, 8, len(self.layers)
        return MLATokenToKVPool(self.size, self.page, self.dtype, *shape, **self.stage(self.layers))

    def own_parts(self, row, slots):
        return [
            Part(f"latent {layer}", tensor, slots, torch.arange(len(slots)))
            for layer, tensor in zip(self.layers, self.pool.kv_buffer, strict=True)
        ]


class Indexed(Mla):
    """As DeepSeek V3.2. Layer 2 reuses the index of the layer before."""

    tokens_in_row = 1

    def make_pool(self):
        return DSATokenToKVPool(
            *(self.size, self.page, 16, self.dtype, 8, len(self.layers)),
            index_head_dim=128,
            kv_cache_dim=24,
            index_kpool=self.tokens_in_row,
            index_kpool_compress=self.tokens_in_row > 1,
            max_running_requests=REQUESTS,
            skip_topk_layers=[layer == 2 for layer in self.layers],
            **self.stage(self.layers),
        )

    def own_parts(self, row, slots):
        indexes = zip(self.layers, self.pool.index_key_cache.buffer, strict=True)
        return super().own_parts(row, slots) + self.page_parts("index", indexes, slots)


class PooledIndex(Indexed):
    """Its indexer has a row for every 4 tokens, and a tail for the tokens that fill none yet."""

    tokens_in_row = 4

    def make_pool(self):
        pool = super().make_pool()
        pool.full_kv_pool = pool  # SGLang looks for a tail only inside a hybrid model's pool.
        return pool

    def own_parts(self, row, slots):
        parts = super().own_parts(row, slots)
        tails = {"key": self.pool._compress_tail_k, "score": self.pool._compress_tail_score}
        return parts + [
            self.state_part(f"{name} {layer}", tensor, row, slots)
            for name, tensors in tails.items()
            for layer, tensor in zip(self.layers, tensors, strict=True)
            if len(slots) % 4 and len(tensor)
        ]


class Windowed(Mha):
    """The even layers have a window."""

    def make_pool(self):
        self.windowed, self.full = ([n for n in self.layers if n % 2 == odd] for odd in (0, 1))
        shape = self.page, self.dtype, len(self.share(HEADS)), 8
        return SWAKVPool(self.size, self.size, *shape, self.windowed, self.full, **ON_CPU)

    def make_allocator(self):
        allocator = SWATokenToKVPoolAllocator(
            self.size, self.size, self.page, self.dtype, "cpu", self.pool, need_sort=False
        )
        slots = torch.arange(self.page, self.size + self.page)
        allocator.full_to_swa_index_mapping[slots] = slots.roll(3 * self.page)
        return allocator

    def window_of(self, slots):
        """The slots in the window's pool, and the first token of the window's first page."""
        first = max(len(slots) - WINDOW, 0) // self.page * self.page
        return self.allocator.full_to_swa_index_mapping[slots], first

    def own_parts(self, row, slots):
        in_window, first = self.window_of(slots)
        return self.kv_parts(self.pool.full_kv_pool, self.full, slots) + self.kv_parts(
            self.pool.swa_kv_pool, self.windowed, in_window, first_needed=first
        )


class Gdn(Mha):
    """As Qwen3-Next: the even layers have a state, whose convolution has Q, K and V in turn."""

    runs = (32, 32, 64)

    def make_pool(self):
        self.linear, self.full = ([n for n in self.layers if n % 2 == odd] for odd in (0, 1))
        shape = Mamba2StateShape.create(
            tp_world_size=self.tp_size,
            intermediate_size=64,
            n_groups=4,
            num_heads=8,
            head_dim=8,
            state_size=8,
            conv_kernel=4,
            conv_shard_groups=self.runs and list(self.runs),
        )
        dtypes = Mamba2StateDType(conv=torch.bfloat16, temporal=torch.float32)
        self.requests = HybridReqToTokenPool(
            size=REQUESTS,
            mamba_size=REQUESTS + 1,
            mamba_spec_state_size=0,
            row_width=2048,
            cache_params=Mamba2CacheParams(shape=shape, layers=self.linear, dtype=dtypes),
            mamba_layer_ids=self.linear,
            enable_mamba_extra_buffer=False,
            **ON_CPU,
        )
        self.requests.req_index_to_mamba_index_mapping[:REQUESTS] = torch.arange(REQUESTS, 0, -1)
        heads = len(self.share(HEADS)), 8
        return HybridLinearKVPool(
            *(self.size, self.dtype, self.page, *heads, self.full, "cpu", self.requests.mamba_pool),
            start_layer=self.layers.start,
        )

    def own_parts(self, row, slots):
        parts = self.kv_parts(self.pool.full_kv_pool, self.full, slots)
        cache, slot = self.requests.mamba_pool.mamba_cache, REQUESTS - row
        channels = [*self.share(32), *self.share(32, 32), *self.share(64, 64)]
        for at, layer in enumerate(self.linear):
            parts += [
                self.state_part(f"conv {layer}", cache.conv[0][at], slot, slots, channels),
                self.state_part(f"ssm {layer}", cache.temporal[at], slot, slots, self.share(8)),
            ]
        return parts


class Mamba2(Gdn):
    """SGLang does not say how its convolution is split."""

    runs = None


class DeepSeekV4(Windowed):
    def make_pool(self):
        return DeepSeekV4TokenToKVPool(
            max_num_reqs=REQUESTS,
            swa_size=self.size,
            c4_size=self.size // 4,
            c128_size=self.size // 128,
            c4_state_pool_size=(self.pages + 1) * 8,
            c128_state_pool_size=(REQUESTS + 1) * 128,
            page_size=self.page,
            swa_page_size=self.page,
            dtype=torch.float8_e4m3fn,
            c4_state_dtype=torch.float32,
            c128_state_dtype=torch.float32,
            qk_nope_head_dim=448,
            qk_rope_head_dim=64,
            indexer_head_dim=128,
            layer_num=len(self.layers),
            compression_ratios=[0, 4, 128, 0],
            **self.stage(self.layers),
        )

    def own_parts(self, row, slots):
        pool, (in_window, first) = self.pool, self.window_of(slots)
        compressed = [*pool.kv_pools[4].kv_buffer, *pool.kv_pools[128].kv_buffer]
        compressed += pool.index_pools[4].contiguous_page_row_buffers()
        windows = list(pool.swa_kv_pool.kv_buffer)
        for state in (pool.compress_state_pools[1], pool.indexer_compress_state_pools[1]):
            windows.append(_in_rings(state))
        parts = self.page_parts("compressed", enumerate(compressed), slots)
        parts += self.page_parts("window", enumerate(windows), in_window, first_needed=first)
        if len(slots) % 128:
            parts.append(
                self.state_part("rest", _in_rings(pool.compress_state_pools[2]), row, slots)
            )
        return parts


def _in_rings(state):
    rows = state.kv_score_buffer.kv_score
    return rows[: len(rows) - len(rows) % state.ring_size].unflatten(0, (-1, state.ring_size))
