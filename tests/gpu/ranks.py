"""The pools of the transfer tests, and what the other process does with its role."""

import asyncio

import torch

import pdxfer
from gpu.cases import noise, placed

SPEC = pdxfer.KVSpec(
    model="test", layers=3, kv_heads=2, head_dim=128, block_size=16, dtype="uint8", scales=True
)
BLOCKS, TOKENS = 160, 150 * 16  # a layer is more than two slots of the ring
SRC_IDS = torch.randperm(BLOCKS, generator=torch.Generator().manual_seed(1))[:150].tolist()
DST_IDS = torch.randperm(BLOCKS, generator=torch.Generator().manual_seed(2))[:150].tolist()


def values(pool, layer):
    """What prefill computes, on the CPU."""
    return {
        name: noise(tensor.nbytes, seed=10 * layer + at).view(tensor.dtype).view(tensor.shape)
        for at, (name, tensor) in enumerate(pool.layer(layer).items())
    }


def fill(pool):
    for layer in pool.layers:
        for name, computed in values(pool, layer).items():
            pool.layer(layer)[name].copy_(computed)
    torch.cuda.current_stream().synchronize()


def holds(pool, layer) -> bool:
    """Whether a kernel launched now finds the layer in its blocks, and zeros in all others."""
    seen = {name: tensor.clone() for name, tensor in pool.layer(layer).items()}
    for name, computed in values(pool, layer).items():
        wanted = torch.zeros_like(computed)
        wanted[DST_IDS] = computed[SRC_IDS]
        if not torch.equal(seen[name].cpu().view(torch.uint8), wanted.view(torch.uint8)):
            return False
    return True


def is_blank(pool) -> bool:
    return not any(t.cpu().any() for layer in pool.layers for t in pool.layer(layer).values())


def wrapped_pool():
    """An engine's pool, with an allocation for each tensor."""
    layers = [pdxfer.KVPool(SPEC, BLOCKS).layer(layer) for layer in range(SPEC.layers)]
    layers = [{name: placed(tensor, "gpu") for name, tensor in held.items()} for held in layers]
    return pdxfer.KVPool.wrap(SPEC, layers)


_roles = []


def open_decode(device: str, **options) -> str:
    pool = wrapped_pool() if device == "wrapped" else pdxfer.KVPool(SPEC, BLOCKS, device=device)
    _roles.append(pdxfer.Decode(pool, **options))
    return _roles[-1].address


def receive() -> list[bool]:
    """Checks each layer as soon as it is said to have landed."""

    async def run():
        async with _roles.pop() as decode, decode.expect("r", DST_IDS, TOKENS) as incoming:
            found = []
            for layer in decode.pool.layers:
                await incoming.layer(layer)
                found.append(holds(decode.pool, layer))
            await incoming.done()
            return found

    return asyncio.run(run())


def send_one_layer_and_stay(address: str) -> None:
    pool = pdxfer.KVPool(SPEC, BLOCKS, device="cuda")
    fill(pool)
    _roles.append(prefill := pdxfer.Prefill(pool, lane="mapped"))
    out = prefill.send("r", SRC_IDS, TOKENS, to=[address])
    out.layer(0)
    _roles.append(out)


def send_the_rest() -> None:
    for layer in (1, 2):
        _roles[-1].layer(layer)
