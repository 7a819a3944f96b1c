"""Receives K, V and scales from prefill.py into random blocks, and checks every value."""

import random

import torch
from common import cache_flags, make_pool, run, values

import pdxfer


async def main(args):
    pool, passed = make_pool(args), 0
    async with pdxfer.Decode(
        pool, args.address, key_file=args.key_file, insecure=args.insecure
    ) as decode:
        print(f"Listening on {decode.address}", flush=True)
        for _ in range(args.rounds):
            offer = await decode.offer()
            block_ids = random.sample(range(pool.blocks), args.blocks)
            async with await offer.grant(block_ids) as incoming:
                passed += await check(pool, incoming)
    print(f"{passed} of {args.rounds} rounds passed")
    return 0 if passed == args.rounds else 1


async def check(pool, incoming):
    block_ids = incoming.block_ids[: pool.spec.blocks_for(incoming.tokens)]
    right = True
    for layer in pool.layers:
        await incoming.layer(layer)  # later layers may still be on their way
        expected = values(pool, layer, len(block_ids), incoming.metadata["seed"])
        for name, tensor in pool.layer(layer).items():
            if not torch.equal(tensor[block_ids], expected[name]):
                print(f"{incoming.request_id}: {name} of layer {layer} is wrong")
                right = False
    await incoming.done()
    return right


if __name__ == "__main__":
    run(main(cache_flags(__doc__)))
