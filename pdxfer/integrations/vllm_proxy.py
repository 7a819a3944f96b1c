"""An HTTP front for vLLM servers that calls prefill and decode at once, so that KV goes by layer.

Decode must be told where prefill's ranks listen, which each of prefill's replies says. So the first
request to a prefill server goes to it first, and later ones use what the last reply said.
"""

import asyncio
import contextlib
import itertools
import json
import logging
import secrets
from collections.abc import AsyncIterator, Sequence
from typing import Any
from urllib.parse import urlsplit

from pdxfer.errors import AddressUnavailable, InvalidArgument, Unsupported
from pdxfer.transport.control.addresses import Address

try:
    import aiohttp
    from aiohttp import web
except ImportError as error:
    raise Unsupported("The proxy needs aiohttp: pip install 'pdxfer[proxy]'.") from error

__all__: list[str] = []  # it is used through `pdxfer proxy`

log = logging.getLogger(__name__)

_MAX_BODY_BYTES = 256 << 20  # prompts may carry images
_CONNECT_SECONDS = 10
_NOT_PASSED_ON = {
    *("accept-encoding", "connection", "content-encoding", "content-length", "content-type"),
    *("date", "expect", "host", "keep-alive", "server", "te", "transfer-encoding", "upgrade"),
}
_NOT_FOR_PREFILL = {"stream_options", "max_completion_tokens", "min_tokens", "n"}

_Body = dict[str, Any]
_Call = asyncio.Task[aiohttp.ClientResponse]


class Proxy:
    """Takes the servers in turn. It sets no deadline of its own: a client's disconnect is one."""

    def __init__(self, prefills: Sequence[str], decodes: Sequence[str]) -> None:
        self._prefills = itertools.cycle([_base_url("--prefill", url) for url in prefills])
        # Health checks have turns of their own, or they could take all those of one server.
        urls = [_base_url("--decode", url) for url in decodes]
        self._decodes, self._checked = itertools.cycle(urls), itertools.cycle(urls)
        self._ranks: dict[str, list[str]] = {}

    @contextlib.asynccontextmanager
    async def serving(self, listen: str) -> AsyncIterator[str]:
        """Gives its URL."""
        address = Address.parse(listen.removeprefix("http://"), listening=True)
        app = web.Application(client_max_size=_MAX_BODY_BYTES)
        app.add_routes(web.post(f"/v1/{p}completions", self._complete) for p in ("", "chat/"))
        app.add_routes(web.get(path, self._ask_decode) for path in ("/v1/models", "/health"))
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=5)
        async with aiohttp.ClientSession(
            # A kept connection may be closed by the server just as a request goes out on it.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
        ) as self._session:
            await runner.setup()
            try:
                try:
                    await web.TCPSite(runner, address.host, address.port).start()
                except OSError as error:
                    raise AddressUnavailable(f"Cannot listen on {listen}: {error}") from None
                yield str(Address(address.host, runner.addresses[0][1])).replace("tcp", "http", 1)
            finally:
                await runner.cleanup()

    async def _ask_decode(self, request: web.Request) -> web.StreamResponse:
        url = next(self._checked) + request.path
        try:
            return await _relay(request, await self._session.get(url, headers=_passed(request)))
        except aiohttp.ClientError as error:
            return _failed(request.path, "Decode", url, error)

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        try:
            body = json.loads(await request.read())
        except (ValueError, RecursionError):
            body = None
        if not isinstance(body, dict):
            return _error(400, "The body must be a JSON object.")
        prefill, decode = next(self._prefills), next(self._decodes)
        # The client's own kv_transfer_params are replaced, so it chooses no address.
        name = secrets.token_hex(16)
        async with contextlib.AsyncExitStack() as calls:

            def call(server: str, fields: _Body) -> _Call:
                task = asyncio.create_task(self._post(server, request, fields))
                calls.callback(_hang_up, task)
                return task

            def call_decode(ranks: list[str] | None) -> _Call:
                params = {"transfer_id": name, "do_remote_prefill": True, "remote_addresses": ranks}
                return call(decode, {**body, "kv_transfer_params": params if ranks else None})

            async def answer(decoding: _Call) -> web.StreamResponse:
                try:
                    return await _relay(request, await decoding)
                except aiohttp.ClientError as error:
                    return _failed(name, "Decode", decode, error)

            assumed = self._ranks.get(prefill)
            prefilling = call(prefill, _for_prefill(body, name))
            decoding = call_decode(assumed) if assumed else None
            if decoding and await _is_refused_before(decoding, prefilling):
                return await answer(decoding)
            try:
                if (reply := await prefilling).status != 200:
                    return await _relay(request, reply)
                ranks = self._learn_ranks(prefill, await reply.json())
            except (aiohttp.ClientError, ValueError) as error:
                self._ranks.pop(prefill, None)
                return _failed(name, "Prefill", prefill, error)
            if decoding is None or ranks != assumed:  # it restarted, or has several replicas
                if decoding:
                    _hang_up(decoding)
                decoding = call_decode(ranks)
            return await answer(decoding)

    async def _post(self, server: str, request: web.Request, body: _Body) -> aiohttp.ClientResponse:
        return await self._session.post(server + request.path, json=body, headers=_passed(request))

    def _learn_ranks(self, prefill: str, reply: object) -> list[str] | None:
        match reply:
            case {"kv_transfer_params": {"remote_addresses": list(ranks)}}:
                self._ranks[prefill] = ranks
                return ranks
        log.warning("%s offers no KV, so decode computes. Is it a pdxfer kv_producer?", prefill)
        self._ranks.pop(prefill, None)
        return None


def _for_prefill(body: _Body, transfer_id: str) -> _Body:
    kept = {name: value for name, value in body.items() if name not in _NOT_FOR_PREFILL}
    params = {"transfer_id": transfer_id, "do_remote_decode": True}
    return {**kept, "stream": False, "max_tokens": 1, "kv_transfer_params": params}


async def _is_refused_before(decoding: _Call, prefilling: _Call) -> bool:
    """Prefill would then compute for nobody, and keep the blocks until its lease ends.

    A status of 500 or more is no refusal: it may come of ranks that have moved.
    """
    await asyncio.wait((decoding, prefilling), return_when=asyncio.FIRST_COMPLETED)
    return decoding.done() and bool(decoding.exception() or 400 <= decoding.result().status < 500)


async def _relay(request: web.Request, reply: aiohttp.ClientResponse) -> web.StreamResponse:
    async with reply:
        response = web.StreamResponse(status=reply.status, headers=_passed(reply))
        response.headers["Content-Type"] = reply.headers.get("Content-Type", "text/plain")
        await response.prepare(request)
        try:
            async for data in reply.content.iter_any():
                await response.write(data)
        except (aiohttp.ClientError, ConnectionError):
            if request.transport:
                request.transport.close()  # or a cut reply would look whole
        return response


def _hang_up(call: _Call) -> None:
    """vLLM aborts a request whose connection closes."""
    if not call.cancel() and not call.cancelled() and not call.exception():
        call.result().close()


def _passed(message: web.Request | aiohttp.ClientResponse) -> dict[str, str]:
    return {k: v for k, v in message.headers.items() if k.lower() not in _NOT_PASSED_ON}


def _failed(name: str, role: str, url: str, error: Exception) -> web.Response:
    log.warning("Request %r failed at %s: %r", name, url, error)
    return _error(502, f"{role} failed ({type(error).__name__}).")


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message, "code": status}}, status=status)


def _base_url(flag: str, url: str) -> str:
    whole = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    with contextlib.suppress(ValueError):
        parts = urlsplit(whole)
        has_host = parts.hostname and not parts.hostname.isdigit()  # a port alone is no host
        if parts.scheme in ("http", "https") and has_host and parts.port != 0:
            return whole
    raise InvalidArgument(f"{flag} is {url!r}, and must be a URL such as http://10.0.0.1:8100.")
