"""What goes with a request's KV: its first token and logprobs, and proof of whose KV it is."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
import xxhash

from pdxfer.cache.layout.shard import Shard
from pdxfer.errors import InvalidArgument, SpecMismatch
from pdxfer.integrations.sglang.transfer.buffers import items_at

_PROMPT = "prompt of "


@dataclass(frozen=True)
class Prompt:
    """Tells prompts apart. Clients choose the rooms, so two different prompts may meet in one."""

    tokens: int
    digest: bytes
    adapter: str | None
    """The name of its LoRA adapter. SGLang's id for that differs between servers."""

    @classmethod
    def of(cls, req: Any, scheduler: Any) -> Self:
        adapter = None
        if req.lora_id:
            loaded = scheduler.tp_worker.model_runner.lora_manager.lora_refs.get(req.lora_id)
            adapter = loaded.lora_name if loaded else req.lora_id
        # A request that decode has retracted comes back with its output, which prefill gets as
        # part of the prompt. The last token of that is decode's next input.
        ids = array("q", req.origin_input_ids)
        ids.extend(req.output_ids[:-1])
        # Each server puts its own hash of an image in the place of its tokens.
        content = ids.tobytes() + (adapter or "").encode()
        digest = b"" if req.multimodal_inputs else xxhash.xxh3_128_digest(content)
        return cls(len(ids), digest, adapter)


def check_room(room: object) -> int:
    """SGLang keeps the room in a tensor, where 0 says that the first token has not come."""
    if not isinstance(room, int) or not 0 < room < 1 << 63:
        raise InvalidArgument(f"bootstrap_room is {room!r}, and must be from 1 to 2**63 - 1.")
    return room


class Handover:
    """SGLang's metadata buffers, in which each request in flight has a row."""

    def __init__(self, args: Any, device: torch.device, shard: Shard) -> None:
        entries = zip(args.aux_data_ptrs, args.aux_data_lens, args.aux_item_lens, strict=True)
        self._buffers = [items_at(at, size // row, row, device) for at, size, row in entries]
        self._row_sizes: list[int] = list(args.aux_item_lens)
        # Decode merges the results of its senders, so each has an entry of its own.
        self._prompt_entry = f"{_PROMPT}{shard}"

    def read(self, row: int, prompt: Prompt) -> dict[str, Any]:
        """On prefill, the result that goes with the request's transfer."""
        rows = torch.cat([buffer[row] for buffer in self._buffers])
        return {"rows": rows.cpu().numpy().tobytes(), self._prompt_entry: prompt.digest}

    def write(self, row: int, prompt: Prompt, result: Mapping[str, Any]) -> None:
        """On decode, puts that result in the row. Raises if it is another prompt's."""
        digests = [digest for name, digest in result.items() if str(name).startswith(_PROMPT)]
        if prompt.digest and any(digest not in (prompt.digest, b"") for digest in digests):
            raise SpecMismatch(
                "Prefill computed another prompt in this bootstrap_room, or used another LoRA "
                "adapter. Send one body to both servers, with a new room for each request."
            )
        rows, size = result.get("rows"), sum(self._row_sizes)
        if not isinstance(rows, bytes) or len(rows) != size:
            raise SpecMismatch(f"Prefill sent {rows!r:.40} for {size} bytes with the first token.")
        parts = torch.split(torch.frombuffer(bytearray(rows), dtype=torch.uint8), self._row_sizes)
        for buffer, part in zip(self._buffers, parts, strict=True):
            buffer[row] = part
