"""The proxy's routes: it splits a request for text between two servers, and passes on the rest."""

import asyncio
import contextlib
import itertools
import json
import logging
import secrets
from collections.abc import AsyncIterable, AsyncIterator, Sequence
from typing import Any

import aiohttp
from aiohttp import web

from pdxfer.checks import seconds
from pdxfer.errors import AddressUnavailable
from pdxfer.integrations.vllm_proxy import usage
from pdxfer.integrations.vllm_proxy.servers import (
    REPLICA_HEADER,
    Headers,
    PrefillServer,
    Server,
    ServerDown,
    addresses_in,
    any_is_healthy,
    base_urls,
    in_order,
    params_in,
)
from pdxfer.transport.control.addresses import Address

log = logging.getLogger(__name__)

_MAX_BODY_BYTES = 256 << 20  # prompts may carry images
_CONNECT_SECONDS = 10
_BACKLOG = 4096  # clients that connect at the same moment
_NOT_PASSED_ON = {
    *("accept-encoding", "connection", "content-encoding", "content-length", "date", "expect"),
    *("host", "keep-alive", "server", "te", "transfer-encoding", "upgrade"),
}
_RESPONSES = "/v1/responses"
# The routes that are split, and what makes prefill stop after one token on each.
_ONE_TOKEN: dict[str, dict[str, Any]] = {
    "/v1/completions": {"max_tokens": 1},
    "/v1/chat/completions": {"max_tokens": 1},
    "/v1/messages": {"max_tokens": 1},
    _RESPONSES: {"max_output_tokens": 1, "store": False},
}
_NOT_FOR_PREFILL = {"stream_options", "max_completion_tokens", "min_tokens", "n"}

_Body = dict[str, Any]
_Call = asyncio.Task[aiohttp.ClientResponse]


class Proxy:
    """Takes the servers in turn. A request has no deadline here: its client's disconnect is one."""

    def __init__(
        self, prefills: Sequence[str], decodes: Sequence[str], shutdown_timeout: float | str = 600
    ) -> None:
        self._prefill_urls = base_urls("--prefill", prefills)
        self._decode_urls = base_urls("--decode", decodes)
        self._shutdown_timeout = seconds("--shutdown-timeout", shutdown_timeout)
        self._turns = itertools.count()

    @contextlib.asynccontextmanager
    async def serving(self, listen: str) -> AsyncIterator[str]:
        """Gives its URL. Leaving stops it from listening, and waits for the replies under way."""
        address = Address.parse(listen.strip().lower().removeprefix("http://"), listening=True)
        app = web.Application(client_max_size=_MAX_BODY_BYTES)
        app.add_routes(web.post(path, self._split) for path in _ONE_TOKEN)
        app.add_routes([web.get("/health", self._health), web.route("*", "/{_:.*}", self._pass_on)])
        runner = web.AppRunner(
            app,
            handler_cancellation=True,
            access_log=None,
            # aiohttp waits this long twice, and takes 0 to mean for ever.
            shutdown_timeout=max(self._shutdown_timeout / 2, 0.001),
        )
        async with contextlib.AsyncExitStack() as stack:
            session = await stack.enter_async_context(_client_session())
            self._prefills = [PrefillServer("prefill", url, session) for url in self._prefill_urls]
            self._decodes = [Server("decode", url, session) for url in self._decode_urls]
            for server in (*self._prefills, *self._decodes):
                stack.callback(server.close)
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            try:
                await web.TCPSite(runner, address.host, address.port, backlog=_BACKLOG).start()
            except OSError as error:
                raise AddressUnavailable(f"Cannot listen on {listen}: {error}") from None
            yield str(Address(address.host, runner.addresses[0][1])).replace("tcp", "http", 1)

    async def _health(self, _: web.Request) -> web.Response:
        """A request needs one server of each role."""
        prefill, decode = await asyncio.gather(
            any_is_healthy(self._prefills), any_is_healthy(self._decodes)
        )
        status = 200 if prefill and decode else 503
        return web.json_response({"prefill": prefill, "decode": decode}, status=status)

    async def _pass_on(self, request: web.Request) -> web.StreamResponse:
        """Passes a request to the first decode that is up, so /metrics stays with one server."""
        data = await request.read()
        body = _json_object(data)
        if body and "kv_transfer_params" in body:
            data = json.dumps({**body, "kv_transfer_params": None}).encode()
        path, decodes = request.rel_url.raw_path_qs, in_order(self._decodes, 0)
        while True:
            decode = decodes.pop(0)
            try:
                reply = await decode.call(
                    request.method, path, data=data or None, headers=_passed(request)
                )
            except ServerDown as down:
                if decodes:
                    continue
                return _error(502, str(down))
            # Only the server that made a stored response has it.
            if not (reply.status == 404 and request.path.startswith(_RESPONSES) and decodes):
                return await _relay(request, reply)
            reply.release()

    async def _split(self, request: web.Request) -> web.StreamResponse:
        body = _json_object(await request.read())
        if body is None:
            return _error(400, "The body must be a JSON object.")
        if request.path == _RESPONSES and (
            body.get("previous_response_id") or body.get("background")
        ):
            return await self._pass_on(request)  # it needs what only a decode server has stored
        turn = next(self._turns)
        prefills, decodes = in_order(self._prefills, turn), in_order(self._decodes, turn)
        while True:
            try:
                return await _serve(request, body, prefills[0], decodes[0])
            except ServerDown as down:
                untried = prefills if down.server is prefills[0] else decodes
                del untried[0]
                if not untried:
                    return _error(502, str(down))


async def _serve(
    request: web.Request, body: _Body, prefill: PrefillServer, decode: Server
) -> web.StreamResponse:
    """Serves a request from one pair of servers, or raises ServerDown before any reply."""
    transfer_id = secrets.token_hex(16)
    decode_headers = _passed(request, without="content-type")
    prefill_headers = {
        k: v for k, v in decode_headers.items() if k.lower() != REPLICA_HEADER.lower()
    }
    replica_header, assumed = await prefill.next_replica(prefill_headers)
    with contextlib.ExitStack() as calls:

        def call(server: Server, fields: _Body, headers: Headers) -> _Call:
            path = request.rel_url.raw_path_qs
            task = asyncio.create_task(server.call("POST", path, json=fields, headers=headers))
            calls.callback(_hang_up, task)
            return task

        def call_decode(addresses: list[str] | None) -> _Call:
            # The client's own kv_transfer_params are replaced, so that it chooses no address.
            params = addresses and {
                "transfer_id": transfer_id,
                "do_remote_prefill": True,
                "remote_addresses": addresses,
            }
            return call(decode, {**body, "kv_transfer_params": params}, decode_headers)

        for_prefill = _for_prefill(request.path, body, transfer_id)
        prefilling = call(prefill, for_prefill, {**prefill_headers, **replica_header})
        decoding = call_decode(assumed) if assumed else None
        if decoding and await _is_refused_before(decoding, prefilling):
            return await _relay(request, await decoding)
        if (reply := await prefilling).status != 200:
            return await _relay(request, reply)
        try:
            prefilled = await reply.json()
        except (aiohttp.ClientError, ValueError) as error:
            raise prefill.failed(error) from None
        addresses = addresses_in(params_in(prefilled))
        if addresses is None:
            log.warning("%s offers no KV, so decode computes. Is it a kv_producer?", prefill.url)
        elif addresses != assumed:
            prefill.ranks_moved(addresses)
        if decoding is None or addresses != assumed:
            if decoding:
                _hang_up(decoding)
            decoding = call_decode(addresses)
        cache_use = usage.cache_use_in(prefilled) if addresses else None
        return await _relay(request, await decoding, cache_use)


def _for_prefill(path: str, body: _Body, transfer_id: str) -> _Body:
    kept = {name: value for name, value in body.items() if name not in _NOT_FOR_PREFILL}
    params = {"transfer_id": transfer_id, "do_remote_decode": True}
    return {**kept, **_ONE_TOKEN[path], "stream": False, "kv_transfer_params": params}


async def _is_refused_before(decoding: _Call, prefilling: _Call) -> bool:
    """Whether decode is down or has refused, so that prefill would compute for nobody.

    A status of 500 or more is no refusal: it may come of prefill's ranks having moved.
    """
    await asyncio.wait((decoding, prefilling), return_when=asyncio.FIRST_COMPLETED)
    return decoding.done() and bool(decoding.exception() or 400 <= decoding.result().status < 500)


async def _relay(
    request: web.Request, reply: aiohttp.ClientResponse, cache_use: usage.CacheUse | None = None
) -> web.StreamResponse:
    async with reply:
        response = web.StreamResponse(status=reply.status, headers=_passed(reply))
        body: AsyncIterable[bytes] = reply.content.iter_any()
        try:
            await response.prepare(request)
            async for data in usage.corrected(body, cache_use) if cache_use else body:
                await response.write(data)
        except (aiohttp.ClientError, ConnectionError):
            if request.transport:
                request.transport.close()  # or a reply that was cut short would look whole
        return response


def _hang_up(call: _Call) -> None:
    """vLLM aborts a request whose connection closes."""
    if not call.cancel() and not call.cancelled() and not call.exception():
        call.result().close()


def _client_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # vLLM closes an idle connection after 5 s, perhaps just as a request goes out on it.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
    )


def _json_object(data: bytes) -> _Body | None:
    try:
        body = json.loads(data)
    except (ValueError, RecursionError):
        return None
    return body if isinstance(body, dict) else None


def _passed(message: web.Request | aiohttp.ClientResponse, without: str = "") -> dict[str, str]:
    dropped = {*_NOT_PASSED_ON, without}
    return {name: value for name, value in message.headers.items() if name.lower() not in dropped}


def _error(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message, "code": status}}, status=status)
