"""A prefill and a decode rank as an engine would drive them. Each runs in a Remote."""

import asyncio
import ctypes
import gc
import logging
import os
import random
import resource
import signal
import subprocess
import time
from dataclasses import dataclass

import psutil
from children import DEADLINE, eventually

import pdxfer
from pdxfer.transport.peer import Peer
from pdxfer.transport.wire import messages
from safety.contents import CANARY, POISON, Contents

SPEC = pdxfer.KVSpec("safety", layers=4, kv_heads=4, head_dim=128, dtype="uint8", scales=True)
LAYERS = range(SPEC.layers)
_CLONE_NEWNS, _CLONE_NEWNET = 0x20000, 0x40000000


class Rank(logging.Handler):
    def __init__(self, blocks=64, shard=None, spec=SPEC, wrapped=False):
        super().__init__()
        self.pool = pdxfer.KVPool(spec, blocks, shard)
        if wrapped:
            layers = map(self.pool.layer, self.pool.layers)
            copies = [{name: held.clone() for name, held in layer.items()} for layer in layers]
            self.pool = pdxfer.KVPool.wrap(spec, copies, shard)
        self.contents = Contents(self.pool)
        self.contents.paint(slice(None), CANARY)
        self.role = None
        self._records, self._said = [], []
        logging.getLogger("pdxfer").addHandler(self)
        logging.getLogger("pdxfer").setLevel(logging.INFO)

    def emit(self, record):
        self._records.append((bool(record.exc_info), self.format(record)))

    def logs(self):
        return [text for _, text in self._records]

    def bugs(self):
        return [text for is_bug, text in self._records if is_bug]

    def start_role(self, listen=None, **options):
        self.role = self.kind(self.pool, listen, **{"timeout": DEADLINE} | options)
        return self.role.address

    async def close_role(self):
        await self.role.close()

    def address(self):
        return self.role.address

    async def connect(self, address, timeout=None):
        await self.role.connect(address, timeout)

    def is_connected(self, address):
        return self.role.is_connected(address)

    def free_blocks(self):
        return self.pool.free_blocks

    def set_variable(self, name, value):
        os.environ[name] = value

    def hold_the_gil(self, seconds):
        ctypes.PyDLL(None).sleep(seconds)

    def usage(self):
        gc.collect()
        process = psutil.Process()
        return process.memory_info().rss, process.num_threads(), process.num_fds()

    def peak_memory(self):
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10

    def record_messages(self):
        send = Peer.send

        def send_and_record(peer, message):
            if hasattr(message, "transfer"):
                self._said.append((send, peer, message))
            send(peer, message)

        Peer.send = send_and_record

    def repeat_messages(self):
        """Says again, in another order, all that it has said about requests."""
        with self.role._reactor.lock:
            for send, peer, message in random.Random(0).sample(self._said, len(self._said)):
                send(peer, message)
        return {type(message).__name__ for _, _, message in self._said}

    def lie(self, kind, **fields):
        """Changes some fields of each message of one kind, until told another lie."""

        def send(to, message):
            changes = fields if type(message).__name__ == kind else {}
            to.connection.send(messages.encode(message.model_copy(update=changes)))

        Peer.send = send

    def become_a_host(self):
        """Moves into a network namespace of its own, which ends with the process."""
        if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNS | _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "cannot make a network namespace")
        self.run("mount --make-rprivate /")
        self.run("mount -t sysfs sysfs /sys")  # where UCX looks for interfaces
        self.run("ip link set lo up")

    def run(self, command):
        subprocess.run(command.split(), check=True)

    def wait_for_carrier(self, interface):
        eventually(lambda: psutil.net_if_stats()[interface].isup, f"{interface} comes up")

    def listening_on(self):
        sockets = psutil.Process().net_connections("inet")
        return sorted(one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN)


@dataclass
class Sending:
    ids: list
    out: pdxfer.Outgoing
    body: asyncio.Future
    task: asyncio.Task


class PrefillRank(Rank):
    kind = pdxfer.Prefill

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self._sending = {}

    async def offer(self, name, tokens, to=None, request_id=None, **arguments):
        """Enters a send() block and stays in it. Its blocks are poisoned as soon as it is left."""
        ids = self.pool.alloc(self.pool.spec.blocks_for(tokens))
        self.contents.fill(ids, name)
        out = self.role.send(request_id or name, ids, tokens, to, **arguments)
        body = asyncio.get_running_loop().create_future()

        async def block():
            try:
                async with out:
                    await body
            finally:
                self.contents.paint(ids, POISON)
                self.pool.free(ids)

        self._sending[name] = Sending(ids, out, body, asyncio.create_task(block()))
        await asyncio.sleep(0)

    def give(self, name, layers):
        for layer in layers:
            self._sending[name].out.layer(layer)

    def set_result(self, name, result):
        self._sending[name].out.set_result(result)

    def wait_for_grant(self, name):
        eventually(lambda: self._sending[name].out.stats.grant_wait, "the grant")

    def leave(self, name, layers=()):
        self.give(name, layers)
        if not (body := self._sending[name].body).done():
            body.set_result(None)

    async def outcome(self, name):
        """Leaves the block, and returns the lanes or raises what it raises."""
        self.leave(name)
        sending = self._sending.pop(name)
        await sending.task
        return set(sending.out.stats.lanes)

    async def send(self, name, tokens, to=None, **arguments):
        await self.offer(name, tokens, to, **arguments)
        self.give(name, self.pool.layers)
        return await self.outcome(name)

    def error(self, name):
        return self._sending[name].out.error

    async def abort(self, name, how, layers=()):
        """Gives `layers`, and aborts as soon as the first bytes are on the move."""
        sending = self._sending[name]
        self.give(name, layers)
        while layers and not sending.out.stats.bytes:
            await asyncio.sleep(0)
        if how == "abort":
            await sending.out.abort("the client left")
        elif how == "abort elsewhere":
            # The block is left while the other task's abort() is still waiting for the engine.
            self._elsewhere = asyncio.create_task(sending.out.abort("the client left"))
            await asyncio.sleep(0)
        elif how == "exception":
            sending.body.set_exception(ZeroDivisionError("in the forward pass"))
        elif how == "cancel":
            sending.task.cancel()
        else:
            await self.role.close()
        self.leave(name)
        await asyncio.wait([self._sending.pop(name).task])
        sending.task.cancelled() or sending.task.exception()

    def pause_and_write_late(self, name, early, late):
        """Stops the process in mid-write. It resumes as the worst writer there can be: one that
        writes the `late` layers before it reads any message."""
        out = self._sending[name].out
        self.wait_for_grant(name)
        with self.role._reactor.lock:
            self.give(name, early)
            while not out.stats.bytes:
                time.sleep(0)
            os.kill(os.getpid(), signal.SIGSTOP)
            self.give(name, late)
            moved = None
            while moved != (moved := out.stats.bytes):
                time.sleep(0.2)


class DecodeRank(Rank):
    """Released blocks are painted at once and set aside, as if another request had them."""

    kind = pdxfer.Decode

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self._incoming, self._set_aside = {}, []

    def start_role(self, listen="127.0.0.1:0", **options):
        return super().start_role(listen, **options)

    def expect(self, name, tokens, source=None, request_id=None):
        ids = self.pool.alloc(self.pool.spec.blocks_for(tokens))
        self._incoming[name] = self.role.expect(request_id or name, ids, tokens, source=source)
        return ids

    def expect_in(self, name, ids):
        self._incoming[name] = self.role.expect(name, ids, len(ids) * self.pool.spec.block_size)

    async def layer(self, name, layer):
        incoming = self._incoming[name]
        await incoming.layer(layer)
        assert not self.contents.wrong(incoming.block_ids, name, incoming.tokens, layer)

    async def done(self, name, timeout=None):
        incoming = self._incoming[name]
        await incoming.done(timeout)
        wrong = self.contents.wrong(incoming.block_ids, name, incoming.tokens)
        assert not wrong, f"wrong bytes in {wrong}"

    async def release_blocks(self, name, timeout=None):
        await self._incoming[name].release(timeout)
        self._reuse(name)

    async def receive(self, name):
        try:
            await self.done(name)
        finally:
            await self.release_blocks(name)

    async def abort(self, name, how, after_layer=None):
        incoming = self._incoming[name]

        async def block():
            async with incoming:
                if how == "exception":
                    raise ZeroDivisionError("in the scheduler")
                await incoming.done(0 if how == "timeout" else None)

        if after_layer is not None:
            await incoming.layer(after_layer)
        if how == "close":
            await self.role.close()
        if how in ("release", "close"):
            await incoming.release()
        else:
            task = asyncio.create_task(block())
            await asyncio.sleep(0)
            if how == "cancel":
                task.cancel()
            await asyncio.gather(task, return_exceptions=True)
        assert incoming.released
        self._reuse(name)

    def error(self, name):
        return self._incoming[name].error

    def quarantined(self):
        return self.pool.quarantined_blocks

    def is_released(self, name):
        return self._incoming[name].released

    def has_bytes_of(self, name, layer):
        incoming = self._incoming[name]
        return not self.contents.wrong(incoming.block_ids, name, incoming.tokens, layer)

    def is_untouched(self):
        return self.contents.is_all(slice(None), CANARY)

    def audit(self):
        """No block that was given back has been written since, and none is missing."""
        assert self.is_untouched(), "a late write"
        self.pool.free(self._set_aside)
        self._set_aside.clear()
        assert (self.pool.free_blocks, self.pool.quarantined_blocks) == (self.pool.blocks, 0)

    def _reuse(self, name):
        ids = self._incoming.pop(name).block_ids
        poisoned = self.contents.count(ids, POISON)
        self.contents.paint(ids, CANARY)
        self._set_aside += ids
        assert not poisoned, "prefill read its blocks after it had let them go"
