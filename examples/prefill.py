"""Fills K, V and scales, and sends each layer to decode.py as soon as it is written."""

import random

from common import BLOCK_SIZE, cache_flags, make_pool, run, values

import pdxfer


async def main(args):
    pool, tokens = make_pool(args), args.blocks * BLOCK_SIZE
    async with pdxfer.Prefill(pool, key_file=args.key_file, insecure=args.insecure) as prefill:
        for number in range(1, args.rounds + 1):
            block_ids, seed = pool.alloc(args.blocks), random.getrandbits(16)
            async with prefill.send(
                f"round-{number}", block_ids, tokens, to=[args.address], metadata={"seed": seed}
            ) as out:
                for layer in pool.layers:
                    for name, computed in values(pool, layer, args.blocks, seed).items():
                        pool.layer(layer)[name][block_ids] = computed
                    out.layer(layer)
            pool.free(block_ids)  # decode has everything by now
            print(f"{out.request_id}: {out.stats.bytes:,} bytes by {', '.join(out.stats.lanes)}")


if __name__ == "__main__":
    run(main(cache_flags(__doc__)))
