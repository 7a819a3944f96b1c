"""`pdxfer proxy` as a process: its limit on open files, and how it ends."""

import asyncio
import contextlib
import resource
import signal

import aiohttp
import pytest
from fake_vllm import FakeServer, Rig, begin_stream, prefilled
from programs import PDXFER, read_until, started

pytestmark = pytest.mark.slow
STREAMS = 1000


@contextlib.asynccontextmanager
async def proxy_process(*flags):
    """Under the usual soft limit of 1,024 open files."""
    limited = "sh", "-c", 'ulimit -Sn 1024 && exec "$@"', "sh"
    async with FakeServer() as prefill, FakeServer() as decode:
        flags += "--listen", "127.0.0.1:0", "--prefill", prefill.url, "--decode", decode.url
        with started(*limited, PDXFER, "proxy", *flags) as process:
            url = read_until(process, "Listening on").split()[-1]
            async with aiohttp.ClientSession(
                url, connector=aiohttp.TCPConnector(limit=0)
            ) as client:
                yield process, Rig([prefill], [decode], client)


async def test_a_thousand_streams_run_at_once_and_all_finish_after_sigterm():
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most_files < 4 * STREAMS:
        pytest.skip(f"the hard limit on open files is only {most_files}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    async with proxy_process() as (process, rig):
        asked = [rig.ask(stream=True) for _ in range(STREAMS)]
        calls = [await rig.decode.next_call() for _ in asked]
        for _ in asked:
            prefilled(await rig.prefill.next_call())
        streams = [await begin_stream(call) for call in calls]
        replies = await asyncio.gather(*asked)

        process.send_signal(signal.SIGTERM)
        read_until(process, "Finishing")
        with pytest.raises(aiohttp.ClientConnectionError):
            while True:
                await rig.health()
        for call, stream in zip(calls, streams, strict=True):
            await stream.write(b"data: [DONE]\n\n")
            call.reply.set_result(stream)
        assert {await reply.read() for reply in replies} == {b"data: [DONE]\n\n"}
        assert await asyncio.to_thread(process.wait, 30) == 0


async def test_a_stream_that_outlasts_the_shutdown_timeout_is_cut_off():
    async with proxy_process("--shutdown-timeout", "200ms") as (process, rig):
        reply, decode, _ = await rig.streaming()
        process.send_signal(signal.SIGINT)
        with pytest.raises(aiohttp.ClientPayloadError):
            await reply.read()
        await decode.hung_up.wait()
        assert await asyncio.to_thread(process.wait, 30) == 130
