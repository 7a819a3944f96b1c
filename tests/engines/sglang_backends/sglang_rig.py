"""Servers without a model, whose ranks all live in this process.

SGLang's own code makes the managers, senders and receivers, cuts the chunks and lists the pages of
each state. This file stands in for the scheduler's loop, the forward pass and the process groups.
"""

import contextlib
import json
import os
import random
from array import array
from types import SimpleNamespace
from unittest import mock

import torch
from cache_support import eventually
from serving import free_port
from sglang.srt.disaggregation import utils
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.decode import DecodePreallocQueue
from sglang.srt.disaggregation.mode import DisaggregationMode
from sglang.srt.disaggregation.prefill import (
    PrefillBootstrapQueue,
    SchedulerDisaggregationPrefillMixin,
)
from sglang.srt.managers.req import Req
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_parallel, get_server_args, process_model_config
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang_models import LAYERS, WINDOW, Mha
from sglang_support import server_args

load_plugins()
BACKEND = utils.TransferBackend("pdxfer")
ENDED = (KVPoll.Failed, KVPoll.Success)


def request(prefill, tokens, room=None, **fields):
    """What a router sends to both servers."""
    ids = random.Random(tokens).choices(range(100), k=tokens)
    meeting = {"bootstrap_host": "127.0.0.1", "bootstrap_port": prefill.port}
    room = random.randrange(1, 1 << 63) if room is None else room
    return {"origin_input_ids": ids, "bootstrap_room": room, **meeting, **fields}


class Stages:
    """Stands in for the group of a rank's pipeline stages, which are made in order."""

    def broadcast_object(self, value, src):
        self.value = value or self.value
        return self.value


class Rank:
    def __init__(self, mode, model, stage):
        self.model, self.rows = model, list(range(1, 8))
        self.pages = random.Random(mode).sample(range(1, model.pages + 1), model.pages)
        self.first_tokens = utils.MetadataBuffers(8, 16, torch.float32, 0)
        if model.allocator.window_pool_names():
            kv_storage_of(model.requests, model.allocator).bind_window_retention(WINDOW, None)
        kind = PrefillBootstrapQueue if mode == "prefill" else DecodePreallocQueue
        self.queue = queue = kind.__new__(kind)
        pools = {"req_to_token_pool": model.requests, "token_to_kv_pool_allocator": model.allocator}
        layers = SimpleNamespace(start_layer=stage.start, end_layer=stage.stop)
        runner = SimpleNamespace(kv_cache_dtype_str="auto", layer_info=layers)
        self.scheduler = SimpleNamespace(
            **pools,
            model_config=process_model_config(),
            server_args=get_server_args(),
            tp_worker=SimpleNamespace(model_runner=runner),
            spec_algorithm=SimpleNamespace(is_dflash_family=lambda: False),
            tree_cache=SimpleNamespace(supports_prefix_sharing=lambda: False),
            disaggregation_mode=DisaggregationMode(mode),
            transfer_backend=BACKEND,
            disagg_metadata_buffers=self.first_tokens,
            disagg_prefill_bootstrap_queue=queue,
            feed_watchdog=lambda: None,
            **dict.fromkeys(
                ["rust_server", "enable_hisparse", "enable_staging", "kv_checksum_computer"]
            ),
        )
        vars(queue).update(
            pools,
            scheduler=self.scheduler,
            transfer_backend=BACKEND,
            token_to_kv_pool=model.pool,
            draft_token_to_kv_pool=model.draft_pool,
            is_mla_backend=utils.is_mla_backend(model.pool),
            metadata_buffers=self.first_tokens,
            tp_rank=get_parallel().tp_rank,
            pp_rank=get_parallel().pp_rank,
            bootstrap_port=0,
            **dict.fromkeys(["draft_kv_ring", "corrector_context", "corrector_on_wire"]),
            **dict.fromkeys(["enable_staging", "queue"]),
        )
        self.manager = queue.kv_manager = queue._init_kv_manager()


class Half:
    """A request on one rank, with its pages."""

    def __init__(self, rank, fields):
        self.rank, model, fields = rank, rank.model, dict(fields)
        self.tokens, self.seed = (
            len(ids := fields.pop("origin_input_ids")),
            fields["bootstrap_room"],
        )
        self.req = Req(str(self.seed), "", array("q", ids), SamplingParams(), **fields)
        self.row = self.req.kv.req_pool_idx = self.req.metadata_buffer_index = rank.rows.pop()
        self.pages = torch.tensor([rank.pages.pop() for _ in range(-(-self.tokens // model.page))])
        slots = (self.pages[:, None] * model.page + torch.arange(model.page)).flatten()
        model.requests.req_to_token[self.row, : len(slots)] = slots
        self.parts = model.parts(self.row, slots[: self.tokens])
        self.transfer = self.begin()

    def poll(self):
        return self.transfer.poll()


class Sending(Half):
    def begin(self):
        self.rank.queue.create_sender(self.req, num_kv_heads=0)
        return self.req.disagg_kv_sender

    def compute(self, end):
        """Writes the values of the tokens up to `end` that are new, and has SGLang send them."""
        req = self.req
        if req.pending_bootstrap:
            self.rank.queue.init_sender(req, self.transfer.pop_decode_prefix_len())
            req.pending_bootstrap, req.extend_end = False, 0
        for part in self.parts:
            new = (req.extend_end <= part.last_tokens) & (part.last_tokens < end)
            part.tensor.view(torch.uint8)[part.rows[new]] = part.values(self.seed)[new]
        req.extend_end = end
        if end == self.tokens:
            req.output_ids.append(self.seed % 1000)
            req.return_logprob, req.logprob.output_token_logprobs_val = True, [-0.25]
        SchedulerDisaggregationPrefillMixin._send_kv(self.rank.scheduler, req, end)


class Receiving(Half):
    def begin(self):
        with mock.patch("sglang.srt.disaggregation.decode.move"):
            queued = self.rank.queue._create_receiver_and_enqueue(self.req)
        queued.kv_receiver.init(self.rank.queue._resolve_prefill_dp_rank(self.req))
        return queued.kv_receiver

    def grant(self, cached=0):
        self.cached, queue = cached, self.rank.queue
        self.before = [part.tensor.view(torch.uint8).clone() for part in self.parts]
        states = queue.state_transfer_payloads(
            self.req, total_prefix_len=cached, seq_len=self.tokens
        )
        pages = self.pages[cached // self.rank.model.page :].int().numpy()
        self.transfer.send_metadata(pages, self.row, states, decode_prefix_len=cached)

    def check(self):
        """The request's rows have prefill's values, and no other byte has changed."""
        for part, expected in zip(self.parts, self.before, strict=True):
            due = part.last_tokens >= max(self.cached, part.first_needed)
            expected[part.rows[due]] = part.values(self.seed)[due]
            assert torch.equal(part.tensor.view(torch.uint8), expected), part.name
        first = self.rank.first_tokens
        assert first.bootstrap_room[self.row, 0].item() == self.seed
        assert first.output_ids[self.row, 0] == self.seed % 1000
        assert first.output_token_logprobs_val[self.row, 0] == -0.25


class Server:
    def __init__(
        self,
        mode,
        model_path,
        kind=Mha,
        *,
        tp=1,
        pp=1,
        dp=1,
        page=4,
        draft=False,
        port=None,
        http_port=30000,
        settings=None,
        **flags,
    ):
        self.mode, self.port, self.replicas = mode, port or free_port(), [[] for _ in range(dp)]
        flags = {"load_balance_method": "follow_bootstrap_room", "port": http_port} | flags
        if draft:
            flags |= {"speculative_algorithm": "EAGLE", "speculative_draft_model_path": model_path}
        arguments = server_args(
            model_path, disaggregation_mode=mode, disaggregation_bootstrap_port=self.port, **flags
        )
        environment = {"PDXFER_SGLANG": json.dumps(settings or {}), "SGLANG_HOST_IP": "127.0.0.1"}
        with arguments, mock.patch.dict(os.environ, environment), contextlib.ExitStack() as closing:
            if mode == "prefill":
                directory = utils.get_kv_class(BACKEND, utils.KVClassType.BOOTSTRAP_SERVER)
                closing.callback(directory(host="127.0.0.1", port=self.port).close)
            for tp_rank in range(dp * tp):
                stages = Stages()
                for pp_rank in range(pp):
                    layers = range(pp_rank * LAYERS // pp, (pp_rank + 1) * LAYERS // pp)
                    with _place(tp_rank, tp, dp, pp_rank, pp, stages):
                        model = kind(tp_rank % tp, tp, layers, page, draft and pp_rank == pp - 1)
                        rank = Rank(mode, model, layers)
                    closing.callback(rank.manager.deregister_buffer_to_engine)
                    if getattr(rank.manager, "stages", None) is not None:
                        closing.callback(rank.manager.stages.close)
                    self.replicas[tp_rank // tp].append(rank)
            self._closing = closing.pop_all()

    def add(self, fields, replica=0):
        kind = Sending if self.mode == "prefill" else Receiving
        return [kind(rank, fields) for rank in self.replicas[replica]]

    def close(self):
        self._closing.close()


def _place(tp_rank, attn_tp, attn_dp, pp_rank, pp_size, stages):
    return get_parallel().override(
        tp_rank=tp_rank,
        tp_size=attn_tp * attn_dp,
        moe_tp_size=attn_tp * attn_dp,
        attn_tp_rank=tp_rank % attn_tp,
        attn_tp_size=attn_tp,
        attn_dp_rank=tp_rank // attn_tp,
        attn_dp_size=attn_dp,
        num_dp_ranks=attn_dp,
        dp_rank=None,
        pp_rank=pp_rank,
        pp_size=pp_size,
        pp_group=stages,
    )


def reach(halves, state):
    """Polls until all have the state. One that has ended otherwise raises its cause."""

    def have_it():
        polls = [half.poll() for half in halves]
        for half, poll in zip(halves, polls, strict=True):
            if poll == KVPoll.Failed != state:
                half.transfer.failure_exception()
            assert poll == state or poll not in ENDED
        return set(polls) == {state}

    eventually(have_it)


def meet(sending, receiving, cached=0):
    reach(receiving, KVPoll.WaitingForInput)
    for half in receiving:
        half.grant(cached)
    reach(sending, KVPoll.WaitingForInput)


def finish(sending, receiving, chunk=None):
    tokens = sending[0].tokens
    for end in [*range(chunk or tokens, tokens, chunk or tokens), tokens]:
        for half in sending:
            half.compute(end)
    reach(sending + receiving, KVPoll.Success)
    for half in receiving:
        half.check()
    for half in sending + receiving:
        half.transfer.clear()


def transfer(prefill, decode, tokens, cached=0, chunk=None):
    fields = request(prefill, tokens)
    sending, receiving = prefill.add(fields), decode.add(fields)
    meet(sending, receiving, cached)
    finish(sending, receiving, chunk)
    return sending


def cause(half):
    reach([half], KVPoll.Failed)
    try:
        half.transfer.failure_exception()
    except Exception as error:
        return error.failure_reason
