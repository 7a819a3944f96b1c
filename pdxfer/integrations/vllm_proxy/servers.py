"""The servers behind the proxy: whose turn it is, which are down, and where prefill's ranks are."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar
from urllib.parse import urlsplit

import aiohttp
from yarl import URL

from pdxfer.checks import text_list
from pdxfer.errors import InvalidArgument

log = logging.getLogger(__name__)

REPLICA_HEADER = "X-data-parallel-rank"
_HEALTH_SECONDS = 5
_PROBE_SECONDS = 60  # Probes wait in prefill's queue like any request.
_MOST_REPLICAS = 1024
# The connector answers this with its ranks' addresses, and sends nothing.
_PROBE = {
    "prompt": [0, 0],  # One token alone crashes a gated delta net in vLLM's CPU build.
    "max_tokens": 1,
    "kv_transfer_params": {"do_remote_decode": True, "probe": True},
}

Headers = Mapping[str, str]
AnyServer = TypeVar("AnyServer", bound="Server")


class ServerDown(Exception):
    """A server failed before the client got any of its reply, so another may take the request."""

    def __init__(self, server: "Server", cause: str) -> None:
        super().__init__(f"No {server.role} server could be reached ({cause}).")
        self.server, self.cause = server, cause


class Server:
    """One vLLM server. It counts as down from a failed call until a call or a check succeeds."""

    def __init__(self, role: str, url: str, session: aiohttp.ClientSession) -> None:
        self.role, self.url, self._session = role, url, session
        self.is_down = False
        self._check: asyncio.Task[bool] | None = None

    async def call(self, method: str, path: str, **options: Any) -> aiohttp.ClientResponse:
        """Returns when the reply's headers have come. Raises ServerDown."""
        try:
            reply = await self._session.request(
                method, URL(self.url + path, encoded=True), allow_redirects=False, **options
            )
        except aiohttp.ClientError as error:
            raise self.failed(error) from None
        # A 500 is passed to the client instead, since the request itself may be its cause.
        if reply.status == 503:
            reply.close()
            raise self.failed("status 503")
        self.is_down = False
        return reply

    def failed(self, cause: Exception | str) -> ServerDown:
        """Records a failure. The client is told only its kind, which shows no address."""
        if not self.is_down:
            log.warning("The %s server at %s is down: %r", self.role, self.url, cause)
        self.is_down = True
        return ServerDown(self, cause if isinstance(cause, str) else type(cause).__name__)

    def check(self) -> asyncio.Task[bool]:
        """Asks its /health in the background. Those who ask meanwhile share the answer."""
        if self._check is None or self._check.done():
            self._check = asyncio.create_task(self._is_healthy())
        return self._check

    def close(self) -> None:
        if self._check:
            self._check.cancel()

    async def _is_healthy(self) -> bool:
        timeout = aiohttp.ClientTimeout(total=_HEALTH_SECONDS)
        try:
            async with self._session.get(f"{self.url}/health", timeout=timeout) as reply:
                reply.raise_for_status()
                self.is_down = False
        except (aiohttp.ClientError, TimeoutError) as error:
            self.failed(error)
        return not self.is_down


class PrefillServer(Server):
    """Decode must be told where prefill's ranks listen, which differs for each replica.

    A replica is one data-parallel rank. vLLM would choose one for each request and say which only
    in its reply, so the proxy chooses, by a header.
    """

    def __init__(self, role: str, url: str, session: aiohttp.ClientSession) -> None:
        super().__init__(role, url, session)
        self._addresses: list[list[str] | None] = []
        """By replica. It is empty until they have been probed, and None if one offers no KV."""
        self._probing: asyncio.Task[ServerDown | None] | None = None
        self._turns = itertools.count()

    async def next_replica(self, headers: Headers) -> tuple[Headers, list[str] | None]:
        """The header that chooses a replica, and its ranks' addresses if they can be known.

        The probe is sent with a client's `headers`, because only clients have the API key.
        """
        if not self._addresses:
            if self._probing is None or self._probing.done():
                self._probing = asyncio.create_task(self._probe_all(headers))
            if down := await asyncio.shield(self._probing):
                raise ServerDown(self, down.cause)
        if len(self._addresses) <= 1:
            return {}, self._addresses[0] if self._addresses else None
        replica = next(self._turns) % len(self._addresses)
        return {REPLICA_HEADER: str(replica)}, self._addresses[replica]

    def ranks_moved(self, addresses: list[str] | None) -> None:
        """A reply had other addresses than expected. If it restarted, every replica has moved."""
        if addresses not in self._addresses:  # or a route has only ignored the header
            self._addresses = []

    def failed(self, cause: Exception | str) -> ServerDown:
        self._addresses = []
        return super().failed(cause)

    def close(self) -> None:
        super().close()
        if self._probing:
            self._probing.cancel()

    async def _probe_all(self, headers: Headers) -> ServerDown | None:
        """No reply says how many replicas there are, so it asks for each until vLLM refuses one.

        If it learns nothing, requests go to prefill first, and the next one probes again.
        """
        found: list[list[str] | None] = []
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                for replica in range(_MOST_REPLICAS):
                    chosen = {**headers, REPLICA_HEADER: str(replica)}
                    reply = await self.call("POST", "/v1/completions", json=_PROBE, headers=chosen)
                    async with reply:
                        if reply.status != 200:
                            break
                        addresses = addresses_in(params_in(await reply.json()))
                    if addresses in found:  # a front before the server has dropped the header
                        break
                    found.append(addresses)
        except ServerDown as down:
            return down
        except (TimeoutError, aiohttp.ClientError, ValueError):
            return None
        self._addresses = found
        return None


def in_order(servers: Sequence[AnyServer], first: int) -> list[AnyServer]:
    """The order in which to try them: from the `first` of those that are up, and then the rest."""
    up = [server for server in servers if not server.is_down]
    down = [server for server in servers if server.is_down]
    if not up:
        return down
    for server in down:
        server.check()  # so that one that has come back gets its turns again
    first %= len(up)
    return up[first:] + up[:first] + down


async def any_is_healthy(servers: Sequence[Server]) -> bool:
    """Returns at the first good answer, so that a server that hangs does not delay it."""
    for answer in asyncio.as_completed([asyncio.shield(server.check()) for server in servers]):
        if await answer:
            return True
    return False


def params_in(reply: object) -> dict[str, Any]:
    params = reply.get("kv_transfer_params") if isinstance(reply, dict) else None
    return params if isinstance(params, dict) else {}


def addresses_in(params: Mapping[str, Any]) -> list[str] | None:
    addresses = params.get("remote_addresses")
    return addresses if isinstance(addresses, list) and addresses else None


def base_urls(flag: str, given: Sequence[str]) -> list[str]:
    """Each entry may hold several URLs, with commas between them."""
    urls = [url for entry in text_list(flag, given) for url in text_list(flag, entry) or [entry]]
    return [_base_url(flag, url) for url in urls or [""]]


def _base_url(flag: str, url: str) -> str:
    whole = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    with contextlib.suppress(ValueError):
        parts = urlsplit(whole)
        has_host = parts.hostname and not parts.hostname.isdigit()  # a port alone is no host
        if parts.scheme in ("http", "https") and has_host and parts.port != 0:
            return str(URL(whole)).rstrip("/")
    raise InvalidArgument(f"{flag} is {url!r}, and must be a URL such as http://10.0.0.1:8100.")
