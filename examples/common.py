"""The flags that the examples share, and the made-up cache of prefill.py and decode.py."""

import argparse
import asyncio
import sys

import torch

import pdxfer

BLOCK_SIZE = 64


def flags(description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--address", default="tcp://127.0.0.1:9881", help="where decode listens")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    # To listen beyond loopback, decode needs one of these two.
    parser.add_argument("--key-file", help="from `pdxfer keygen`; the same key on both sides")
    parser.add_argument("--insecure", action="store_true", help="no key, on a trusted network")
    return parser


def cache_flags(description):
    parser = flags(description)
    parser.add_argument("--dtype", default="bfloat16", help="bfloat16 or uint8")
    parser.add_argument("--layers", type=positive, default=5, help="layers of the model")
    parser.add_argument("--pool-blocks", type=positive, default=20, help="blocks in the pool")
    parser.add_argument("--blocks", type=positive, default=5, help="blocks sent in each round")
    parser.add_argument("--rounds", type=positive, default=1, help="requests to send")
    args = parser.parse_args()
    if args.blocks > args.pool_blocks:
        parser.error(f"--blocks is {args.blocks}, and --pool-blocks only {args.pool_blocks}")
    return args


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def make_pool(args):
    spec = pdxfer.KVSpec(
        "example", args.layers, 2, 128, block_size=BLOCK_SIZE, dtype=args.dtype, scales=True
    )
    return pdxfer.KVPool(spec, args.pool_blocks, device=args.device)


def values(pool, layer, blocks, seed):
    """A layer's K, V and scales in a request's blocks. Either side can make them from the seed."""
    random = torch.Generator().manual_seed(seed * pool.spec.layers + layer)
    return {
        name: (torch.rand(blocks, *tensor.shape[1:], generator=random) * 127).to(tensor)
        for name, tensor in pool.layer(layer).items()
    }


def run(main):
    try:
        sys.exit(asyncio.run(main))
    except pdxfer.PdxferError as error:
        sys.exit(f"{type(error).__name__}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
