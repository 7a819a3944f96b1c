"""A program that knows only released calls, and so runs on the release and on the current code.

Its arguments and results are plain values, because a class may have moved between the two.
"""

import asyncio
import runpy
from pathlib import Path
from types import SimpleNamespace

import pdxfer

BLOCKS = 48


def make_spec(name, **fields):
    """`name` is one of the specs below, or a folder with a model's config.json."""
    if isinstance(name, Path):
        return pdxfer.KVSpec.from_pretrained(name, **fields)
    gqa = {"kv_heads": 4, "head_dim": 32}
    indexer = pdxfer.TensorSpec("indexer", 17, "uint8")
    specs = {
        "gqa": gqa,
        "scales": gqa | {"dtype": "fp8", "scales": True, "tensor_scales": {0: {"k": 0.5}}},
        "mla": {"latent_dim": 72, "side_tensors": [indexer], "draft_layers": 1},
        "windows": gqa | {"layer_specs": {1: pdxfer.LayerSpec(window=20)}},
        "opaque": gqa | {"layout": "opaque:engine"},
    }
    if name not in specs:
        specs[name] = gqa | _fields_of_a_later_release()[name]
    return pdxfer.KVSpec(**{"model": "org/name", "layers": 3} | specs[name] | fields)


def _fields_of_a_later_release():
    """Specs that only the current code can make."""
    layer, table, tensor = pdxfer.LayerSpec, pdxfer.TableSpec, pdxfer.TensorSpec

    def in_own_table(own, tensors=()):
        return {"layer_specs": {1: layer(tensors, table="own")}, "table_specs": {"own": own}}

    return {
        "state tables": in_own_table(table("state"), [tensor("k", 32, "bf16", 4, rows=16)]),
        "compressed tables": in_own_table(table("compressed", ratio=4)),
        "chunked windows": in_own_table(table("window", window=20, chunked=True)),
        "block sizes by table": in_own_table(table(block_size=32)),
        "opaque tables": in_own_table(table(opaque=True)),
        "layers without a cache": {"layer_specs": {1: layer(cached=False)}},
        "shared layers": {"layer_specs": {1: layer(shares=0)}},
        "a window in its table": in_own_table(table("window", window=20)),
        "plain rows": {"layout": "opaque:engine", "table_specs": {"full": table(opaque=False)}},
    }


def scattered_blocks(spec, tokens):
    """Ids that are neither in order nor next to each other, and differ from table to table."""
    count, tables = spec.blocks_for(tokens), list(spec.tables)
    ids = {
        table: [BLOCKS - 1 - 2 * (index * count + block) for block in range(count)]
        for index, table in enumerate(tables)
    }
    return ids if len(tables) > 1 else ids[tables[0]]


class Program:
    """All ranks of one replica, or one cache at a time."""

    def __init__(self, release):
        # Both sides take the release's reference, so that they agree on what a request holds.
        (source,) = release.glob("tests/**/reference.py")
        self._reference = SimpleNamespace(**runpy.run_path(str(source)))
        self._ranks = []

    def package(self):
        return Path(pdxfer.__file__)

    def start(self, role, spec="gqa", fields=(), tp=1, pp=1, dcp=1, **options):
        """Starts a Prefill or a Decode for each rank, and returns their addresses."""
        for tp_rank in range(tp):
            for pp_rank in range(pp):
                pool = self._pool(
                    spec, fields, pdxfer.Shard(tp_rank, tp, pp_rank, pp, dcp_size=dcp)
                )
                self._ranks.append(getattr(pdxfer, role)(pool, **options))
        return [rank.address for rank in self._ranks]

    async def connect(self, addresses):
        await self._ranks[0].connect(addresses)

    async def close(self):
        while self._ranks:
            await self._ranks.pop().close()

    async def send(self, request_id, tokens, to=None, abort=None, pause=False):
        """Sends from every rank, in two chunks. Returns the lanes that carried it.

        After the first chunk it aborts with the reason `abort`, or with `pause` it waits until
        the request has failed.
        """

        async def send_from(prefill):
            blocks = scattered_blocks(prefill.pool.spec, tokens)
            self._reference.write(prefill.pool, blocks, tokens, seed=request_id)
            metadata = {"prompt": [1, 2, 3], "raw": b"\xff"}
            async with prefill.send(request_id, blocks, tokens, to=to, metadata=metadata) as out:
                for layer in prefill.pool.layers:
                    out.layer(layer, 0, tokens // 2)
                if abort:
                    await out.abort(abort)
                    return []
                while pause and not out.error:
                    await asyncio.sleep(0.01)
                for layer in prefill.pool.layers:
                    out.layer(layer, tokens // 2)
                out.set_result({"token": 42})
            return out.stats.lanes

        return set().union(*await asyncio.gather(*map(send_from, self._ranks)))

    async def receive(self, request_id, tokens, cached_tokens=0, source=None):
        """Receives on every rank and checks every byte. Returns the metadata and the result."""

        async def receive_on(decode):
            pool, blocks = decode.pool, scattered_blocks(decode.pool.spec, tokens)
            self._reference.paint(pool)
            async with decode.expect(request_id, blocks, tokens, cached_tokens, source) as incoming:
                for layer in pool.layers:
                    await incoming.layer(layer)
                await incoming.done()
            self._reference.assert_holds(pool, (blocks, tokens, request_id, cached_tokens))
            return incoming.metadata, incoming.result

        return await asyncio.gather(*map(receive_on, self._ranks))

    async def reject(self, why):
        (await self._ranks[0].offer()).reject(why)

    async def grant_and_leave(self):
        """Releases a request before it is complete, which aborts it."""
        await (await self._ranks[0].accept()).release()

    def renew(self, request_id, source):
        self._ranks[0].renew(request_id, source)

    async def blocks_in_use(self):
        for rank in self._ranks:
            await rank.drain()
        return sum(BLOCKS - rank.pool.free_blocks for rank in self._ranks)

    async def save(self, storage, tokens, spec="gqa", fields=(), tp=1, prompt=(), **options):
        """Stores a prompt from every rank. `prompt` has its adapter, salt and content."""
        for tp_rank in range(tp):
            pool = self._pool(spec, fields, pdxfer.Shard(tp_rank, tp))
            blocks = scattered_blocks(pool.spec, tokens)
            self._reference.write(pool, blocks, tokens)
            async with pdxfer.TieredCache(pool, storage=storage, **options) as cache:
                assert await cache.save(list(range(tokens)), blocks, **dict(prompt)) == tokens
                assert await cache.flush()

    async def load(self, storage, tokens, spec="gqa", fields=(), tp=1, prompt=(), **options):
        """Loads on every rank and checks every byte. Returns each rank's hit."""
        hits = []
        for tp_rank in range(tp):
            pool = self._pool(spec, fields, pdxfer.Shard(tp_rank, tp))
            blocks = scattered_blocks(pool.spec, tokens)
            async with pdxfer.TieredCache(
                pool, storage=storage, prefetch_threshold=0, **options
            ) as cache:
                hits.append(await cache.load(list(range(tokens)), blocks, **dict(prompt)))
            self._reference.assert_holds(pool, (blocks, tokens, 0, 0, hits[-1]))
        return hits

    def _pool(self, spec, fields, shard):
        pool = pdxfer.KVPool(make_spec(spec, **dict(fields)), BLOCKS, shard)
        return self._reference.paint(pool)
