"""Lets the ranks of one replica settle on the smallest of their values."""

from datetime import timedelta
from typing import TypeAlias

import torch
import torch.distributed as dist

from pdxfer.errors import InvalidArgument, InvalidState, PeerLost

Group: TypeAlias = "dist.ProcessGroup | None"


def check_group(group: Group) -> Group:
    if group is not None:
        backend = dist.get_backend(group) if isinstance(group, dist.ProcessGroup) else repr(group)
        if not isinstance(group, dist.ProcessGroup) or backend == "nccl":
            raise InvalidArgument(
                f"group is {backend}, and must be a torch.distributed group that takes CPU "
                "tensors, such as new_group(backend='gloo')."
            )
    return group


def smallest(value: int, group: Group, timeout: float) -> int:
    """A collective call."""
    return smallest_and_largest(value, group, timeout)[0]


def smallest_and_largest(
    value: int, group: Group, timeout: float, subject: int = 0
) -> tuple[int, int]:
    """A collective call. `subject` says what the value is of, and must be equal on every rank."""
    if group is None:
        return value, value
    values = torch.tensor([value, -value, subject, -subject], device="cpu")
    try:
        work = dist.all_reduce(values, dist.ReduceOp.MIN, group, async_op=True)
        # To torch, no time at all means no deadline.
        work.wait(timedelta(seconds=max(timeout, 0.001)))
    except RuntimeError as error:
        raise PeerLost(f"The group's ranks did not all answer in {timeout} s: {error}") from error
    least, negated_most, lowest_subject, negated_highest = values.tolist()
    if lowest_subject != -negated_highest:
        raise InvalidState(
            "The group's ranks asked about different prompts. Each must make the same lookups and "
            "loads, in the same order."
        )
    return int(least), -int(negated_most)
