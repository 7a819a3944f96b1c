"""Reads and writes `kv_transfer_params`, which come from clients and may hold anything."""

import hashlib
import re
import secrets
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from vllm.v1.request import Request

from pdxfer.cache.layout.shard import MAX_RANKS
from pdxfer.cache.tiered.hashing import page_keys
from pdxfer.errors import InvalidArgument
from pdxfer.integrations.vllm.commands import Prompt, RemoteKV, Transfer
from pdxfer.integrations.vllm.identity import adapter_digest
from pdxfer.transport.control.addresses import Address

OTHER_PROMPT_MEDIA = "other_prompt_media"
"""In an offer's metadata, it says that prefill had another prompt, and with how many media."""

_MAX_TEXT = 256
_FROM_THE_HEADER = ("cmpl-", "chatcmpl-", "generate-tokens-")
# vLLM puts a sample's number before the id that the router chose, and random digits after it. Only
# those routes have samples. On /v1/responses a client may choose an id that begins with a number.
_SAMPLE = rf"(?P<sample>[0-9]{{1,9}})_(?={'|'.join(_FROM_THE_HEADER)})"
_REQUEST_ID = re.compile(rf"(?:{_SAMPLE})?(?P<chosen>.*?)(?:-[0-9a-f]{{8}})?", re.DOTALL)
_LATER_TURN = re.compile(r"resp_.*_[1-9][0-9]*", re.DOTALL)
# Each prompt of a list has its place in the list at the end of its id.
_PLACE_IN_LIST = re.compile(r"^(cmpl-.*)-\d+$", re.DOTALL)
_SECRET = secrets.token_hex(16)


def prompt_of(request: Request, tokens: int, adapter: str | None) -> Prompt:
    """The request's first `tokens`, with hashes of the media and embeddings behind them."""
    behind: dict[int, list[str]] = defaultdict(list)  # A video and its sound share a position.
    for feature in request.mm_features or ():
        behind[feature.mm_position.offset].append(feature.identifier)
    if (embeds := request.prompt_embeds) is not None:
        digest = hashlib.sha256(embeds.cpu().contiguous().view(torch.uint8).numpy())
        digest.update(repr(request.prompt_is_token_ids).encode())
        behind[0].append(digest.hexdigest())
    content = {position: repr(hashes) for position, hashes in behind.items()}
    return Prompt(request.all_token_ids[:tokens], adapter, request.cache_salt, content)


def outgoing_transfer(request: Request, tokens: int, *, push: bool) -> Transfer:
    """The transfer that prefill makes of a request.

    Its name has the prompt's digest, so that no id can bring one prompt's KV to another.
    """
    # The samples and prompts of one HTTP request get one id, as its reply has room for only one.
    own = _id_from_header(request) if push else _hashed(_SECRET + _http_id(request))
    transfer_id = request.kv_transfer_params.get("transfer_id") or own
    return _transfer(request, _text("transfer_id", transfer_id), _digest(request), tokens)


def is_later_sample(request: Request) -> bool:
    """Whether it is one of the `n` samples of a prompt, and not the first."""
    return bool(int(_parse_id(request)["sample"] or 0))


def is_later_turn(request: Request) -> bool:
    """After a built-in tool, /v1/responses goes on with a new prompt and the old parameters."""
    return bool(_LATER_TURN.fullmatch(_parse_id(request)["chosen"]))


def receipt_of(name: str) -> str:
    """Names an empty request, which prefill offers if it has the transfer `name` in its queue."""
    return f"queued/{name}"


def id_of(name: str) -> str:
    """The router's id in a transfer's name."""
    return name.rpartition("/")[0]


def reply_for(transfer: Transfer) -> dict[str, Any]:
    """What prefill's reply carries, for the router to pass to decode."""
    transfer_id, _, digest = transfer.name.rpartition("/")
    return {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        "transfer_id": transfer_id,
        "remote_prompt": digest,
        "remote_media": transfer.media,
    }


def engine_id(addresses: Sequence[str]) -> str:
    """vllm-router passes on only an engine's id, so the id is the list of its ranks' addresses."""
    return ",".join(addresses)


def push_identity(addresses: Sequence[str]) -> dict[str, Any]:
    """A reply with these fields makes vllm-router call both servers at once from then on."""
    first = Address.parse(addresses[0])
    return {
        "transfer_mode": "push",
        "remote_engine_id": engine_id(addresses),
        "remote_host": first.host,
        "remote_port": first.port,
    }


def read_remote(request: Request, tokens: int) -> RemoteKV:
    """Where decode gets a request's KV. Raises InvalidArgument if the parameters do not say."""
    params, digest = request.kv_transfer_params, _digest(request)
    transfer_id = params.get("transfer_id")
    if is_pushed := transfer_id is None and bool(params.get("remote_request_id")):
        transfer_id = _id_from_header(request)
    if request.abort_immediately:
        # vLLM makes this stand-in for a request that it has refused, so that prefill is told. It
        # does not have the real prompt.
        digest = _text("remote_prompt", params.get("remote_prompt", digest))
    addresses = (Address.parse(_text("An address", text)) for text in _addresses(params))
    return RemoteKV(
        _transfer(request, _text("transfer_id", transfer_id), digest, tokens),
        sources=tuple(dict.fromkeys(map(str, addresses))),
        is_computed=params.get("remote_prompt") == digest,  # Only prefill's reply has a digest.
        is_pushed=is_pushed,
    )


def had_another_prompt(params: Mapping[str, Any], transfer: Transfer) -> bool:
    """Whether prefill's reply, if that is what `params` are, was for other tokens or media."""
    digest = transfer.name.rpartition("/")[2]
    return bool(params.get("remote_prompt", digest) != digest)


def _transfer(request: Request, transfer_id: str, digest: str, tokens: int) -> Transfer:
    media = len(request.mm_features or ()) + (request.prompt_embeds is not None)
    return Transfer(f"{transfer_id}/{digest}", tokens, adapter_digest(request.lora_request), media)


def _parse_id(request: Request) -> re.Match[str]:
    match = _REQUEST_ID.fullmatch(request.request_id)
    assert match  # The pattern's middle takes anything.
    return match


def _http_id(request: Request) -> str:
    return _PLACE_IN_LIST.sub(r"\1", _parse_id(request)["chosen"])


def _id_from_header(request: Request) -> str:
    """In push mode the router gives both servers one X-Request-Id, and no transfer id.

    A route that ignores that header leaves only the prompt's digest to tell transfers apart.
    """
    http_id = _http_id(request)
    return _hashed(http_id) if http_id.startswith(_FROM_THE_HEADER) else "unnamed"


def _hashed(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def _addresses(params: Mapping[str, Any]) -> list[Any]:
    listed = params.get("remote_addresses")
    if listed is None and isinstance(engine := params.get("remote_engine_id"), str):
        listed = engine.split(",")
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
    """A digest of the prompt, which must stay equal to that of a peer of pdxfer 0.1.0.

    So it has only the name of an adapter. The digest of the adapter's files goes with the offer.
    """
    tokens, lora = request.num_prompt_tokens, request.lora_request
    prompt = prompt_of(request, tokens, lora and lora.lora_name)
    (key,) = page_keys(prompt.token_ids, tokens, prompt.adapter, prompt.salt, prompt.content)
    return key[:16].hex()
