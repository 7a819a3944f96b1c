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
    groups = tensor.groups or heads
    if shard.tp_size >= groups:
        each, place = heads // groups, shard.tp_rank // (shard.tp_size // groups)
    else:
        each, place = heads // shard.tp_size, shard.tp_rank
    return list(range(place * each, (place + 1) * each))


def as_rows(pool, layer, tensor):
    """A pool's tensor as bytes, [block, token, head, byte]. It is a view."""
    held = pool.layer(layer)[tensor.name]
    if not tensor.width:
        held = held.as_strided((*held.shape, 1), (*held.stride(), 1))
    if not tensor.heads:
        held = held.unsqueeze(2)
    elif pool.spec.layout != "NHD" or tensor.rows:
        held = held.transpose(1, 2)
    return held.view(torch.uint8)


def tensors_of(pool):
    return [(layer, tensor) for layer in pool.layers for tensor in pool.spec.layer(layer).tensors]


def own_rows(pool, table_name, tokens, start=0, end=None):
    """The rows of tokens [start, end) that a rank has: their numbers in the model and in the rank.

    It works this out row by row, and shares no code with the tables that it checks.
    """
    table, shard = pool.spec.table(table_name), pool.shard
    ratio, end = table.ratio or 1, tokens if end is None else end
    if table.window:
        in_window = tokens % table.window if table.chunked else table.window
        start = max(start, tokens - in_window)
    rows = torch.arange(end // ratio)
    if table.interleaved:
        rows = rows[
            rows // max(shard.dcp_interleave // ratio, 1) % shard.dcp_size == shard.dcp_rank
        ]
    wanted = rows >= start // ratio
    return rows[wanted], torch.arange(len(rows))[wanted]


def write(pool, block_ids, tokens, seed=0, start=0, end=None, layers=None):
    """Puts the reference's tokens [start, end) in a pool, as far as each layer's window goes.

    A state is the one after `end` tokens, and is written unless its id is a placeholder.
    """
    spec, end = pool.spec, tokens if end is None else end
    for layer, tensor in tensors_of(pool):
        if layers is not None and layer not in layers:
            continue
        name = spec.table_of(layer, tensor)
        ids = block_ids[name] if isinstance(block_ids, dict) else block_ids
        ids, heads = torch.as_tensor(ids, dtype=torch.long), own_heads(pool.shard, tensor)
        table, held = spec.table(name), as_rows(pool, layer, tensor)
        if table.kind != "state":
            rows, at = own_rows(pool, name, tokens, start, end)
            size = table.block_size // (table.ratio or 1)
            held[ids[at // size], at % size] = dense(spec, layer, tensor, tokens, seed)[rows][
                :, heads
            ]
        elif end and (block := ids[(end - 1) // table.block_size]) >= 0:
            held[block] = dense(spec, layer, tensor, tensor.rows, f"{seed} after {end}")[:, heads]


def paint(pool, value=CANARY):
    for layer, tensor in tensors_of(pool):
        as_rows(pool, layer, tensor).fill_(value)
    return pool


def assert_holds(pool, *requests, layers=None, twin=None):
    """The pool has exactly these requests, each as write()'s arguments, and canaries elsewhere.

    A wrapped pool whose tables overlap needs a `twin`, in which they overlap in the same way.
    """
    tables = {pool.spec.table_of(layer, tensor) for layer, tensor in tensors_of(pool)}
    blocks = {table: pool.blocks_in(table) for table in tables}
    expected = paint(twin or pdxfer.KVPool(pool.spec, blocks, pool.shard))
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
