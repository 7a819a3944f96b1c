"""The transfer back end, loaded by SGLang's plugin system, on SGLang's real pools."""

import contextlib
import http.server
import json
import time
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import zmq
from cache_support import eventually
from prometheus_client import REGISTRY
from serving import free_port
from sglang.srt.disaggregation import utils
from sglang.srt.disaggregation.base.conn import KVPoll, StateType
from sglang.srt.disaggregation.common.conn import KVTransferError
from sglang.srt.disaggregation.decode import DecodeRequest, DecodeTransferQueue
from sglang.srt.lora.lora_registry import LoRARef
from sglang_models import DeepSeekV4, Gdn, Indexed, Mamba2, Mha, Mla, PooledIndex, Windowed
from sglang_rig import Server, cause, finish, meet, reach, request, transfer
from sglang_support import model_folder, server_args, skip_unless_isolated

import pdxfer

KEY, OTHER_KEY = "a" * 32, "b" * 32


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    skip_unless_isolated("One of these prefills")
    return model_folder(tmp_path_factory.mktemp("model"), full_attention_layer_ids=[1, 3])


@pytest.fixture
def server(model):
    made = []

    def make(mode, kind=Mha, model=model, **options):
        made.append(Server(mode, model, kind, **options))
        return made[-1]

    with server_args(model):
        yield make
    for one in made:
        one.close()


@pytest.fixture
def pair(server):
    return server("prefill"), server("decode")


def begin(prefill, decode, tokens=21):
    fields = request(prefill, tokens)
    meet(sending := prefill.add(fields), receiving := decode.add(fields))
    return sending, receiving


# Models and ranks.


@pytest.mark.parametrize(
    ("kind", "of_prefill", "of_decode"),
    [
        (Mha, {"page": 1}, {"page": 8}),
        (Mha, {"tp": 2, "pp": 2, "draft": True}, {"draft": True}),
        (Mha, {}, {"tp": 8}),
        (Mla, {"tp": 2, "draft": True}, {"pp": 2, "draft": True}),
        (Indexed, {"pp": 2, "page": 64}, {"tp": 2, "page": 64}),
        (PooledIndex, {"page": 256}, {"pp": 2, "page": 256}),
        (Windowed, {"pp": 2}, {"tp": 2}),
        (Gdn, {"tp": 2, "pp": 2}, {}),
        (Gdn, {}, {"tp": 2}),
        (Mamba2, {"tp": 2}, {"tp": 2}),
        (DeepSeekV4, {"page": 256}, {"tp": 2, "page": 256}),
    ],
    ids=lambda value: getattr(value, "__name__", None) or str(value),
)
def test_every_byte_arrives_and_no_other_changes(server, kind, of_prefill, of_decode):
    prefill, decode = server("prefill", kind, **of_prefill), server("decode", kind, **of_decode)
    page = of_decode.get("page", 4)
    transfer(prefill, decode, 1)
    transfer(prefill, decode, 2 * page, cached=2 * page if kind is Mha else 0)
    transfer(prefill, decode, 5 * page + 1, cached=page, chunk=page + 2)
    transfer(prefill, decode, 2 * page + 3, cached=2 * page, chunk=page)


@pytest.mark.parametrize(("kind", "page"), [(Mha, 4), (Indexed, 64), (Windowed, 4), (Gdn, 4)])
def test_a_chunk_arrives_before_the_next_is_computed(server, kind, page):
    servers = server("prefill", kind, page=page), server("decode", kind, page=page)
    (sending,), (receiving,) = begin(*servers, tokens=8 * page)
    sending.compute(page)
    part = receiving.parts[0]
    eventually(lambda: part.tensor[part.rows[page - 1]].any())
    assert (sending.poll(), receiving.poll()) == (KVPoll.WaitingForInput, KVPoll.Transferring)
    finish([sending], [receiving])


@pytest.mark.parametrize(
    ("kind", "of_decode", "named"),
    [
        (Mha, {"json_model_override_args": '{"rms_norm_eps": 0.1}'}, "rms_norm_eps"),
        (Mha, {"revision": "v2"}, "revision"),
        (Mha, {"draft": True}, "setting draft"),
        (Mamba2, {"tp": 2}, "tensors in layer 0"),
        (Windowed, {"page": 8}, "block_size"),
    ],
)
def test_a_difference_fails_the_request_and_is_named(server, kind, of_decode, named):
    prefill, decode = server("prefill", kind), server("decode", kind, **of_decode)
    reach(receiving := decode.add(request(prefill, 9)), KVPoll.WaitingForInput)
    receiving[0].grant()
    assert named in cause(receiving[0])


def test_an_unknown_state_is_refused_by_name(server, monkeypatch):
    monkeypatch.setattr(utils, "_wire_state_type", lambda _: StateType.SWA_RING)
    with pytest.raises(pdxfer.Unsupported, match="'swa_ring'"):
        server("decode", Windowed)


@pytest.mark.parametrize("routing", ["follow_bootstrap_room", "round_robin", "named"])
def test_decode_finds_the_data_parallel_rank_that_has_the_request(server, routing):
    method = "round_robin" if routing == "named" else routing
    prefill = server("prefill", dp=2, load_balance_method=method)
    decode = server("decode", dp=2)
    for room in (1, 2, 3):
        replica = (room + (routing != "follow_bootstrap_room")) % 2
        named = replica if routing == "named" else None
        fields = request(prefill, 9, room, disagg_prefill_dp_rank=named)
        receiving = decode.add(fields, replica=room // 2)
        meet(sending := prefill.add(fields, replica), receiving)
        finish(sending, receiving)
    (stray,) = decode.add(request(prefill, 9, disagg_prefill_dp_rank=2))
    assert "data-parallel rank 2" in cause(stray)


def test_the_first_stage_answers_for_all(server):
    (first, last), receiving = begin(server("prefill", pp=2), server("decode", pp=2))

    def agreed():
        utils.pp_sync_polls([], None, 0, 1, None, None)  # Each stage's loop calls this.
        return first.transfer.poll_pp_release()

    eventually(lambda: agreed() == KVPoll.WaitingForInput)
    first.compute(first.tokens)
    reach([first], KVPoll.Success)
    assert agreed() == KVPoll.WaitingForInput
    receiving[1].transfer.abort()
    eventually(lambda: agreed() == KVPoll.Failed)
    for half in (first, last):
        with pytest.raises(Exception, match="another rank" if half is first else "AbortReq"):
            half.transfer.failure_exception()
    eventually(lambda: first.rank.manager.stages.collect(0) == [None, None])


# Failures.


def test_prefill_computes_only_once_decode_has_pages(pair):
    fields = request(pair[0], 9)
    sending, receiving = (one.add(fields) for one in pair)
    reach(receiving, KVPoll.WaitingForInput)
    assert sending[0].poll() == KVPoll.Bootstrapping
    meet(sending, receiving)


@pytest.mark.parametrize("when", ["before the grant", "after a chunk"])
@pytest.mark.parametrize("side", [0, 1], ids=["prefill", "decode"])
def test_an_abort_reaches_the_other_server(pair, side, when):
    fields = request(pair[0], 21)
    (sending,), (receiving,) = halves = [one.add(fields) for one in pair]
    reach([receiving], KVPoll.WaitingForInput)
    if when == "after a chunk":
        meet([sending], [receiving])
        sending.compute(8)
    halves[side][0].transfer.abort()
    if when == "before the grant":
        receiving.grant()
    else:
        sending.compute(21)  # A batch goes on with a request that has failed.
    assert all("Aborted by AbortReq" in cause(half) for half in (sending, receiving))
    assert sending.transfer.failed_by_requested_abort() == (side == 0)
    transfer(*pair, 9)


@contextlib.contextmanager
def paused(half):
    """Stands in for a stopped process: the rank answers no message, and so may still write."""
    with ThreadPoolExecutor(1) as other_thread:
        lock = half.rank.manager.role._reactor.lock
        other_thread.submit(lock.acquire).result()
        try:
            yield
        finally:
            other_thread.submit(lock.release)


@pytest.fixture
def two_writers(server):
    """Two ranks on each side in mid-transfer, where prefill writes into decode's pool itself."""
    servers = (server(mode, tp=2, settings={"lane": "put"}) for mode in ("prefill", "decode"))
    sending, receiving = begin(*servers)
    for half in sending:
        half.compute(8)
    parts = [half.parts[-1] for half in receiving]
    eventually(lambda: all(part.tensor[part.rows[7]].any() for part in parts))
    return sending, receiving


def test_decode_keeps_the_pages_on_all_ranks_while_one_has_a_writer(two_writers, monkeypatch):
    sending, receiving = two_writers
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()

    def queue_of(rank):
        half, queue = receiving[rank], DecodeTransferQueue.__new__(DecodeTransferQueue)
        queued = DecodeRequest(half.req, half.transfer, metadata_buffer_index=half.row)
        queue.queue = SimpleNamespace(items=lambda: [queued])
        queue.scheduler = SimpleNamespace(enable_decode_hicache=False)
        queue.metadata_buffers = half.rank.first_tokens
        queue.gloo_group = torch.distributed.ProcessGroupGloo(store, rank, 2)
        return queue

    with ThreadPoolExecutor(2) as ranks:
        queues = list(ranks.map(queue_of, (0, 1)))

        def agreed():
            return list(ranks.map(lambda queue: queue._poll_with_metadata_gate()[0], queues))

        with paused(sending[1]):
            sending[0].transfer.abort()
            reach(receiving[:1], KVPoll.Failed)
            for _ in range(10):
                assert agreed() == [KVPoll.Transferring] * 2
                time.sleep(0.01)
            assert receiving[1].rank.manager.pages.pool.quarantined_blocks
        eventually(lambda: agreed() == [KVPoll.Failed] * 2)
    assert receiving[1].rank.manager.pages.pool.quarantined_blocks == 0


@pytest.mark.parametrize("call", ["failure_exception", "clear"])
def test_the_calls_before_sglang_frees_pages_outlast_the_writer(two_writers, call):
    sending, receiving = two_writers
    with ThreadPoolExecutor(1) as scheduler:
        with paused(sending[1]):
            returned = scheduler.submit(getattr(receiving[1].transfer, call))
            assert not wait([returned], timeout=0.2).done
        returned.exception(30)
    assert receiving[1].rank.manager.pages.pool.quarantined_blocks == 0


@pytest.mark.parametrize("call", ["failure_exception", "clear"])
def test_they_outlast_the_reader_of_a_rank_that_has_not_failed_itself(pair, call):
    (sending,), (receiving,) = begin(*pair)
    sending.compute(8)
    pool = sending.rank.manager.pages.pool
    assert pool.free_blocks < pool.blocks
    with contextlib.suppress(KVTransferError):
        getattr(sending.transfer, call)()
    assert pool.free_blocks == pool.blocks
    assert "Prefill aborted it" in cause(receiving)


@pytest.mark.parametrize("side", [0, 1], ids=["prefill", "decode"])
def test_either_server_restarts_alone_and_may_have_other_ranks(server, pair, side):
    transfer(*pair, 9)
    halves = begin(*pair)
    halves[0][0].compute(8)
    pair[side].close()
    assert "closed" in cause(halves[1 - side][0])
    again = server(pair[side].mode, tp=2, port=pair[side].port)
    transfer(*((again, pair[1]) if side == 0 else (pair[0], again)), 9)


def test_each_side_gives_up_on_one_that_never_comes(server):
    prefill, decode = (
        server(mode, settings={"prefill_timeout": 0.5}) for mode in ("prefill", "decode")
    )
    (sending,), (receiving,) = prefill.add(request(prefill, 9)), decode.add(request(prefill, 9))
    reach([receiving], KVPoll.WaitingForInput)
    receiving.grant()
    assert "No decode asked" in cause(sending)
    assert "after 0.5 s" in cause(receiving)


def test_two_prompts_in_one_room_give_no_wrong_answer(pair):
    prefill, decode = pair
    fields = request(prefill, 9)
    sending, receiving = prefill.add(fields), decode.add(fields | {"origin_input_ids": [1] * 9})
    assert "Another request in flight" in cause(*prefill.add(fields))
    meet(sending, receiving)
    sending[0].compute(9)
    assert "another prompt" in cause(*receiving)
    assert not receiving[0].rank.first_tokens.bootstrap_room.numpy().any()


def load_adapter(server, lora_id, name):
    adapters = mock.Mock(lora_refs={lora_id: LoRARef(lora_id=lora_id, lora_name=name)})
    for replica in server.replicas:
        for rank in replica:
            rank.scheduler.tp_worker.model_runner.lora_manager = adapters
    return {"lora_id": lora_id}


@pytest.mark.parametrize("of_prefill", ["sql", "chat", None])
def test_both_sides_need_an_adapter_of_one_name(pair, of_prefill):
    prefill, decode = pair
    fields = request(prefill, 9)
    sending = prefill.add(fields | (load_adapter(prefill, "p", of_prefill) if of_prefill else {}))
    receiving = decode.add(fields | load_adapter(decode, "d", "sql"))
    meet(sending, receiving)
    if of_prefill == "sql":
        finish(sending, receiving)
    else:
        sending[0].compute(9)
        assert "another LoRA adapter" in cause(*receiving)


def test_a_retracted_request_keeps_its_adapter_and_its_replica(server):
    prefill, decode = server("prefill", dp=2, load_balance_method="round_robin"), server("decode")
    prefill.add(fields := request(prefill, 9), replica=1)
    (half,) = decode.add(fields | load_adapter(decode, "d", "sql"))
    reach([half], KVPoll.WaitingForInput)
    with mock.patch.object(half.rank.manager, "recomputes") as posts:
        half.rank.manager.submit_prefill_recompute(
            half.transfer, half.req.build_rebootstrap_payload()
        )
    body = posts.submit.call_args.args[-1]
    assert body.get("lora_path") == "sql"
    assert body["routed_dp_rank"] == body["disagg_prefill_dp_rank"] == 1


# What clients say, and the directory.


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"bootstrap_room": 0}, "bootstrap_room is 0"),
        ({"bootstrap_room": -1}, "bootstrap_room is -1"),
        ({"bootstrap_host": "a b/c"}, "is not like"),
        ({"bootstrap_host": None}, "has no bootstrap_host"),
        ({"bootstrap_port": 70000}, "is not like"),
        ({"bootstrap_host": "127.0.0.2"}, "`allow` has only"),
    ],
)
def test_a_bad_request_fails_at_once(server, fields, named):
    decode = server("decode", settings={"allow": ["127.0.0.1"]})
    (receiving,) = decode.add(request(decode, 9) | fields)
    assert receiving.poll() == KVPoll.Failed
    assert named in cause(receiving)


@pytest.mark.parametrize(
    ("listen", "host"),
    [("127.0.0.1:0", "localhost"), ("[::1]:0", "::1"), ("0.0.0.0:0", "127.0.0.2")],
)
def test_prefill_is_reached_by_the_host_that_the_request_names(server, monkeypatch, listen, host):
    monkeypatch.setenv("PDXFER_KEY", KEY)
    prefill, decode = server("prefill", settings={"listen": listen}), server("decode")
    fields = request(prefill, 9, bootstrap_host=host)
    meet(sending := prefill.add(fields), receiving := decode.add(fields))
    finish(sending, receiving)


def test_a_rank_is_dialled_only_if_it_is_allowed_too(server):
    prefill = server("prefill")
    decode = server("decode", settings={"allow": [f"127.0.0.1:{prefill.port}"]})
    assert prefill.replicas[0][0].manager.role.address in cause(*decode.add(request(prefill, 9)))


def test_the_directory_answers_only_those_who_have_the_key(server, monkeypatch):
    quickly = {"refused_timeout": 0.1}
    keyless = server("decode", settings=quickly)
    monkeypatch.setenv("PDXFER_KEY", OTHER_KEY)
    stranger = server("decode", settings=quickly)
    monkeypatch.setenv("PDXFER_KEY", KEY)
    prefill, decode = server("prefill"), server("decode")
    refused = [*keyless.add(request(prefill, 9)), *stranger.add(request(prefill, 9))]
    refused += stranger.add(request(prefill, 9, bootstrap_port=free_port()))
    assert all("No directory of ranks answers" in cause(half) for half in refused)
    transfer(prefill, decode, 9)


def test_the_directory_outlives_bad_messages(pair):
    server = {"replicas": 4096, "ranks_in_replica": 4096, "follows_rooms": True, "http_port": 1}
    too_many = {"kind": "register", "server": server, "rank": 0, "address": "127.0.0.1:1"}
    messages = [b"", b"\xff", b"[" * 5000, b'{"kind": "ask"}', json.dumps(too_many).encode()]
    with zmq.Context() as context, context.socket(zmq.DEALER) as client:
        client.linger = 0
        client.connect(f"tcp://127.0.0.1:{pair[0].port}")
        for message in [*messages, b'{"kind": "ask", "rooms": []}']:
            client.send(message)
        assert client.poll(30_000)
        assert client.recv_json()["addresses"] == [pair[0].replicas[0][0].manager.role.address]
        with client.get_monitor_socket(zmq.EVENT_DISCONNECTED) as hang_ups:
            client.send(bytes(1 << 20))
            assert hang_ups.poll(30_000)
            client.disable_monitor()
    transfer(*pair, 9)


@pytest.mark.parametrize(
    ("settings", "named"),
    [({"listen": "0.0.0.0:0"}, "pdxfer keygen"), ({"alow": []}, "'alow'"), ([1], "JSON object")],
)
def test_bad_settings_stop_the_start(server, settings, named):
    with pytest.raises(pdxfer.InvalidArgument, match=named):
        server("prefill", settings=settings)


# The rest of SGLang's interface.


def test_transfers_go_on_after_the_pools_memory_is_released_and_resumed(pair):
    transfer(*pair, 9)
    for one in pair:
        one.replicas[0][0].manager.deregister_buffer_to_engine()
        one.replicas[0][0].queue.resume_memory_occupation()
    transfer(*pair, 9)


@pytest.mark.parametrize("status", [200, 500])
def test_a_retracted_request_goes_back_to_its_prefill(server, status):
    bodies = []

    class Front(http.server.BaseHTTPRequestHandler):
        """Stands in for prefill's HTTP server."""

        def do_POST(self):
            bodies.append((self.path, self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(status)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Front) as front:
        prefill, decode = server("prefill", http_port=front.server_port), server("decode", tp=2)
        reach(receiving := decode.add(fields := request(prefill, 9)), KVPoll.WaitingForInput)
        for half in receiving:
            half.grant()
            half.rank.manager.submit_prefill_recompute(half.transfer, {"rid": "r"})
        front.handle_request()
    assert bodies == [("/generate", b'{"rid": "r"}')]
    if status == 200:
        finish(prefill.add(fields), receiving)
    else:
        assert "500 Server Error" in cause(receiving[0])


def test_metrics(server):
    servers = [server(mode, enable_metrics=True) for mode in ("prefill", "decode")]
    (sending,) = transfer(*servers, 9)
    sent = sending.transfer.get_transfer_metric().transfer_total_bytes
    assert sent == sum(part.values(0).numel() for part in sending.parts)
    samples = [one for family in REGISTRY.collect() for one in family.samples]
    for name, value in (("bytes_total", sent), ("last_layer_wait_seconds_count", 1)):
        found = [one.value for one in samples if one.name == f"sglang:pdxfer_{name}" and one.value]
        assert found == [value, value]
