"""The names that a fragment in the docs may use without defining them, and the peers behind them.

Each name is made when the fragment first uses it, from what the fragment has defined by then. So
`prefill` and `cache` belong to the fragment's own `pool`, if it has made one.
"""

import asyncio
import contextlib
import re
from concurrent.futures import ThreadPoolExecutor

import torch

import pdxfer
from pdxfer import Decode, blocking

TOKEN_IDS = list(range(40))
BLOCKS = 64
_RECEIVES = re.compile(r"decode\.\w*(accept|offer|expect)")


class ExampleNames(dict):
    """The globals of one example. Leaving `with` closes all that was made for it."""

    def __init__(self, source):
        super().__init__(__name__="__main__")
        self._source = source
        self._is_whole_program = bool(re.search(r"^import pdxfer$", source, re.M))
        self._stack = contextlib.ExitStack()
        self._threads = ThreadPoolExecutor()
        self._deliveries, self._roles, self._pools, self._given_blocks = [], [], [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()
        self._threads.shutdown()

    def __missing__(self, name):
        make = getattr(self, f"_make_{name}", None)
        if self._is_whole_program or not make:
            raise KeyError(name)
        self[name] = make()
        return self[name]

    def decode_with_a_request(self, *arguments, **options):
        """Stands for `pdxfer.Decode`. If the example waits for a request, a prefill sends one."""
        decode = Decode(*arguments, **options)
        self._pools.append(decode.pool)
        if not self._is_whole_program and _RECEIVES.search(self._source):
            self._deliveries.append(self._threads.submit(_send_one_request, decode))
        return decode

    def check_nothing_is_left(self):
        """Every request has ended, and every block that the example took is free again."""
        for delivery in self._deliveries:
            delivery.result()
        for role in self._roles:
            blocking(role.drain(timeout=10))
        for pool, block_ids in self._given_blocks:
            with contextlib.suppress(pdxfer.InvalidBlocks):  # the example may have freed them
                pool.free(block_ids)
        for pool in [*self._pools, *self.values()]:
            if isinstance(pool, pdxfer.KVPool):
                leaked = pool.blocks - pool.free_blocks
                assert not leaked, f"The example leaks {leaked} blocks."

    def _role(self, role):
        self._roles.append(self._stack.enter_context(role))
        return role

    def _make_asyncio(self):
        return asyncio

    def _make_torch(self):
        return torch

    def _make_pdxfer(self):
        return pdxfer

    def _make_model(self):
        from small_models import small_model

        return small_model("llama")

    def _make_spec(self):
        if re.search(r"\bmodel\b(?!=)", re.sub(r"#.*", "", self._source)):
            from pdxfer.integrations.transformers import spec_of

            return spec_of(self["model"])
        return pdxfer.KVSpec("org/name", layers=4, kv_heads=4, head_dim=16)

    def _make_pool(self):
        self._pools.append(pdxfer.KVPool(self["spec"], BLOCKS))
        return self._pools[-1]

    _make_target_pool = _make_draft_pool = _make_pool

    def _make_rank(self):
        return 0

    def _make_token_ids(self):
        return list(TOKEN_IDS)

    _make_prompt = _make_token_ids

    def _make_generated(self):
        return [7, 8, 9]

    def _make_tokens(self):
        return len(TOKEN_IDS)

    def _make_block_ids(self):
        pool = self["pool"]
        block_ids = pool.alloc(pool.spec.blocks_for(len(TOKEN_IDS)))
        self._given_blocks.append((pool, block_ids))
        return list(block_ids)

    def _make_cache(self):
        return self._stack.enter_context(pdxfer.TieredCache(self["pool"]))

    def _make_prefill(self):
        return self._role(pdxfer.Prefill(self["pool"]))

    def _make_decode(self):
        return self._role(self.decode_with_a_request(self["pool"]))

    def _make_address(self):
        decode = self._role(Decode(_pool_like(self["pool"])))
        self._threads.submit(_receive_until_closed, decode)
        return decode.address

    def _make_decode_addresses(self):
        return [self["address"]]


def _pool_like(pool):
    return pdxfer.KVPool(pool.spec, BLOCKS, pool.shard)


def _send_one_request(decode):
    pool, tokens = _pool_like(decode.pool), len(TOKEN_IDS)
    block_ids = pool.alloc(pool.spec.blocks_for(tokens))
    with (
        pdxfer.Prefill(pool) as prefill,
        prefill.send("r1", block_ids, tokens, decode.address, {"tokens": TOKEN_IDS}) as out,
    ):
        for layer in pool.layers:
            out.layer(layer)
        out.set_result({"token": 42})


def _receive_until_closed(decode):
    """Closing the role ends this with an error that nobody needs to see."""
    while True:
        with contextlib.suppress(pdxfer.Aborted), blocking(decode.accept()) as incoming:
            blocking(incoming.done())
