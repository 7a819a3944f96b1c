"""Reads and writes `kv_transfer_params`, which come from clients and may hold anything."""

import hashlib
import secrets
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from vllm.v1.request import Request

from pdxfer.cache.layout.shard import MAX_RANKS
from pdxfer.cache.tiered.hashing import page_keys
from pdxfer.errors import InvalidArgument
from pdxfer.integrations.vllm.orders import Prompt, Ticket
from pdxfer.integrations.vllm.settings import Settings
from pdxfer.transport.control.addresses import Address

_MAX_TEXT = 256


def prompt_of(request: Request, tokens: int, *, across_hosts: bool = False) -> Prompt:
    behind: dict[int, list[str]] = defaultdict(list)  # a video and its sound share a position
    for feature in request.mm_features or ():
        behind[feature.mm_position.offset].append(feature.identifier)
    if (embeds := request.prompt_embeds) is not None:
        digest = hashlib.sha256(embeds.cpu().contiguous().view(torch.uint8).numpy())
        digest.update(repr(request.prompt_is_token_ids).encode())
        behind[0].append(digest.hexdigest())
    content = {position: repr(hashes) for position, hashes in behind.items()}
    adapter = None
    if lora := request.lora_request:
        # A name can be given to another adapter later, but paths differ between hosts.
        adapter = lora.lora_name if across_hosts else repr((lora.lora_name, lora.lora_path))
    return Prompt(request.all_token_ids[:tokens], adapter, request.cache_salt, content)


def name_transfer(request: Request) -> str:
    """For prefill: the router's id, or a new one, and a digest of the prompt.

    With the digest, no choice of id can bring one prompt's KV to another.
    """
    given = request.kv_transfer_params.get("transfer_id")
    return f"{_text('transfer_id', given or secrets.token_hex(16))}/{_digest(request)}"


def hand_over(transfer: str, addresses: Sequence[str]) -> dict[str, Any]:
    """What prefill's reply carries, for the router to pass to decode."""
    transfer_id, _, digest = transfer.rpartition("/")
    return {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        "transfer_id": transfer_id,
        "remote_addresses": list(addresses),
        "remote_prompt": digest,
    }


def read_ticket(request: Request, settings: Settings) -> Ticket | None:
    """For decode. None if prefill computed another prompt, as for all but the first of a batch."""
    params, digest = request.kv_transfer_params, _digest(request)
    transfer_id, listed = _text("transfer_id", params.get("transfer_id")), _addresses(params)
    addresses = dict.fromkeys(Address.parse(_text("An address", text)) for text in listed)
    for address in addresses:
        settings.check_allowed(address)
    if request.abort_immediately:  # it stands in for a refused request, so that prefill hears of it
        digest = _text("remote_prompt", params.get("remote_prompt", digest))
    if params.get("remote_prompt", digest) != digest:
        return None
    # Only prefill's reply has the digest. Without it, prefill may not even have begun.
    patience = settings.timeout if "remote_prompt" in params else settings.prefill_timeout
    sources = tuple(map(str, addresses))
    return Ticket(f"{transfer_id}/{digest}", sources, request.num_prompt_tokens, patience)


def _addresses(params: dict[str, Any]) -> list[Any]:
    listed = params.get("remote_addresses")
    if not isinstance(listed, list) or not 0 < len(listed) <= MAX_RANKS:
        raise InvalidArgument(
            f"remote_addresses is {listed!r:.80}, and must be a list of 1 to {MAX_RANKS} addresses."
        )
    return listed


def _text(name: str, value: object) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= _MAX_TEXT or not value.isprintable():
        raise InvalidArgument(
            f"{name} is {value!r:.80}, and must be text of 1 to {_MAX_TEXT} characters."
        )
    return value


def _digest(request: Request) -> str:
    tokens = request.num_prompt_tokens
    prompt = prompt_of(request, tokens, across_hosts=True)
    (key,) = page_keys(prompt.token_ids, tokens, prompt.adapter, prompt.salt, prompt.content)
    return key[:16].hex()
