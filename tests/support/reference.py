"""A dense reference cache, and pools written and read by plain torch indexing."""

import zlib

import torch

import pdxfer

CANARY = 0xA5


def dense(spec, layer, tensor, tokens, seed=0):
    """The bytes of a whole tensor of one request, as [token, head, byte]."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {layer} {tensor.name}".encode()))
    shape = (tokens, tensor.heads or 1, tensor.row_bytes)
    return torch.randint(256, shape, dtype=torch.uint8, generator=generator)


def own_heads(shard, tensor):
    heads = tensor.heads or 1
    if shard.tp_size >= heads:
        return [shard.tp_rank // (shard.tp_size // heads)]
    each = heads // shard.tp_size
    return list(range(shard.tp_rank * each, (shard.tp_rank + 1) * each))


def as_rows(pool, layer, tensor):
    """A pool's tensor as bytes, [block, token, head, byte]. It is a view."""
    held = pool.layer(layer)[tensor.name]
    if not tensor.width:
        held = held.as_strided((*held.shape, 1), (*held.stride(), 1))
    if not tensor.heads:
        held = held.unsqueeze(2)
    elif pool.spec.layout != "NHD":
        held = held.transpose(1, 2)
    return held.view(torch.uint8)


def tensors_of(pool):
    return [(layer, tensor) for layer in pool.layers for tensor in pool.spec.layer(layer).tensors]


def write(pool, block_ids, tokens, seed=0, start=0, end=None, layers=None):
    """Puts the reference's tokens [start, end) in a pool, as far as each layer's window goes."""
    size = pool.spec.block_size
    for layer, tensor in tensors_of(pool):
        if layers is not None and layer not in layers:
            continue
        layer_spec = pool.spec.layer(layer)
        ids = block_ids[layer_spec.table] if isinstance(block_ids, dict) else block_ids
        first = max(start, tokens - (layer_spec.window or tokens))
        at = torch.arange(first, max(tokens if end is None else end, first))
        rows = dense(pool.spec, layer, tensor, tokens, seed)[at][:, own_heads(pool.shard, tensor)]
        as_rows(pool, layer, tensor)[
            torch.as_tensor(ids, dtype=torch.long)[at // size], at % size
        ] = rows


def paint(pool, value=CANARY):
    for layer, tensor in tensors_of(pool):
        as_rows(pool, layer, tensor).fill_(value)
    return pool


def assert_holds(pool, *requests, layers=None):
    """The pool has exactly these requests, each as write()'s arguments, and canaries elsewhere."""
    expected = paint(pdxfer.KVPool(pool.spec, pool.blocks, pool.shard))
    for request in requests:
        write(expected, *request, layers=layers)
    for layer, tensor in tensors_of(pool):
        found, wanted = (as_rows(each, layer, tensor) for each in (pool, expected))
        assert torch.equal(found, wanted), f"layer {layer}'s {tensor.name} differs on {pool.shard}"


async def send(prefill, request_id, block_ids, tokens, to=None, seed=0, **options):
    write(prefill.pool, block_ids, tokens, seed)
    async with prefill.send(request_id, block_ids, tokens, to=to, **options) as out:
        for layer in prefill.pool.layers:
            out.layer(layer)
    return out
