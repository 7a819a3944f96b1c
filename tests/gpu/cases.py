"""Random copies with the result that torch indexing gives, and a slow producer."""

import random
from dataclasses import dataclass

import torch

from pdxfer._native import CopyPlan
from pdxfer.cache.layout.planner import Pairing, View

ROUTES = [("pinned", "gpu"), ("gpu", "pinned"), ("gpu", "gpu")]


def noise(*shape: int, seed: int = 0) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.empty(shape, dtype=torch.uint8).random_(generator=generator)


def placed(tensor: torch.Tensor, where: str) -> torch.Tensor:
    """A copy of a CPU tensor, complete when this returns."""
    if where == "gpu":
        tensor = tensor.to("cuda:0")
        torch.cuda.current_stream().synchronize()
        return tensor
    return tensor.pin_memory() if where == "pinned" else tensor.clone()


def write_slowly(target: torch.Tensor, values: torch.Tensor) -> None:
    """Queues a kernel that spins for about 50 ms, and then the write."""
    torch.cuda._sleep(100_000_000)
    target.copy_(values)


def rows(tensor, ids, start, end):
    tokens = torch.arange(start, end)
    return torch.as_tensor(ids)[tokens // tensor.shape[1]], tokens % tensor.shape[1]


@dataclass
class Case:
    plan: CopyPlan
    target: torch.Tensor
    expected: torch.Tensor

    def is_right(self) -> bool:
        return torch.equal(self.target.cpu(), self.expected)


def _side(rng, tensors, tokens, grain):
    """Padded and permuted tensors in one buffer that ends with the last byte of the last."""
    block_size = rng.choice([1, 2, 3, 16, 64])
    needed = -(-tokens // block_size)
    blocks, layouts, size = needed + rng.randint(0, 2), [], 0
    for heads, width in tensors:
        sizes, strides, reach = [blocks, block_size, heads], [0, 0, 0], width
        for axis in rng.sample(range(3), 3):
            strides[axis] = reach + rng.choice([0, 0, 0, grain, 64])
            reach = strides[axis] * sizes[axis]
        offset = size + -size % 16 + rng.choice([0, grain])
        layouts.append(((*sizes, width), (*strides, 1), offset))
        size = offset + width + sum(s * (n - 1) for s, n in zip(strides, sizes, strict=True))
    ids = rng.sample(range(blocks), needed)
    return (
        noise(size, seed=rng.getrandbits(32)),
        layouts,
        sorted(ids) if rng.random() < 0.3 else ids,
    )


def random_case(seed: int, route: tuple[str, str], ids_on_gpu=False, most_tokens=100) -> Case:
    rng = random.Random(seed)
    grain = rng.choice([16, 16, 16, 8, 4, 2, 1])
    widths = [grain, 4, 5 * grain, 64, 256, 1152]
    tensors = [(rng.randint(1, 4), rng.choice(widths)) for _ in range(rng.randint(1, 3))]
    end = rng.randint(1, most_tokens)
    start = rng.choice([0, rng.randint(0, end)])
    source, src_layouts, src_ids = _side(rng, tensors, end, grain)
    before, dst_layouts, dst_ids = _side(rng, tensors, end, grain)

    expected = before.clone()
    for src_layout, dst_layout in zip(src_layouts, dst_layouts, strict=True):
        src, dst = source.as_strided(*src_layout), expected.as_strided(*dst_layout)
        dst[rows(dst, dst_ids, start, end)] = src[rows(src, src_ids, start, end)]

    source, target = placed(source, route[0]), placed(before, route[1])
    pairing = Pairing(
        [View.of(source.as_strided(*layout), "BNHD") for layout in src_layouts],
        [View.of(target.as_strided(*layout), "BNHD") for layout in dst_layouts],
        memory=(source, target),
    )
    ids = [
        placed(torch.tensor(side, dtype=rng.choice([torch.int32, torch.int64])), where)
        for side, where in zip(
            (src_ids, dst_ids), ["gpu" if ids_on_gpu else "cpu"] * 2, strict=True
        )
    ]
    return Case(pairing.plan_unchecked(*ids, start, end), target, expected)
