"""The parts of SGLang that this back end names, which another version may have changed."""

import inspect
import logging
import pkgutil

import sglang

from pdxfer.errors import Unsupported

log = logging.getLogger(__name__)

_VERSION_TRIED = "1.0.1"
# Each name under sglang.srt, with the parameters of a function whose calls pdxfer takes.
_NAMED = {
    "disaggregation.base.conn.BaseKVSender.__init__": (
        "self mgr bootstrap_addr bootstrap_room req_has_disagg_prefill_dp_rank"
    ),
    "disaggregation.base.conn.BaseKVSender.init": "self num_kv_indices aux_index",
    "disaggregation.base.conn.BaseKVSender.send": "self kv_indices state_indices num_kv_tokens",
    "disaggregation.base.conn.BaseKVReceiver.__init__": "self mgr bootstrap_addr bootstrap_room",
    "disaggregation.base.conn.BaseKVReceiver.send_metadata": (
        "self kv_indices aux_index state_indices decode_prefix_len destination"
    ),
    "disaggregation.prefill.PrefillBootstrapQueue._init_kv_manager": "self",
    "disaggregation.prefill.PrefillBootstrapQueue.create_sender": "self req num_kv_heads",
    "disaggregation.decode.DecodePreallocQueue._init_kv_manager": "self",
    "disaggregation.decode.DecodePreallocQueue._create_receiver_and_enqueue": (
        "self req is_rebootstrap"
    ),
    "disaggregation.decode.DecodeTransferQueue._poll_with_metadata_gate": "self",
    "disaggregation.decode._bootstrap_addr": "req",
    "disaggregation.common.conn.KVTransferError": None,
    "disaggregation.pp_consensus_store.PPConsensusStore.collect": None,
    "disaggregation.utils.ABORT_REASON_REQUEST": None,
    "disaggregation.utils.all_reduce_flags": None,
    "disaggregation.utils.is_mla_backend": None,
    "disaggregation.utils.pp_sync_polls": None,
    "managers.scheduler.Scheduler.feed_watchdog": None,
    "mem_cache.deepseek_v4_memory_pool.DeepSeekV4TokenToKVPool": None,
    "mem_cache.memory_pool.DSATokenToKVPool": None,
    "mem_cache.memory_pool.MambaPool._iter_transfer_state_entries": None,
    "mem_cache.static_kv_storage.StaticKVStorage.retained_window_lengths": None,
    "runtime_context.process_model_config": None,
}


def check_internals() -> None:
    """Stops a server at its start, where it would otherwise fail at some request."""
    versions = f"This is SGLang {sglang.__version__}, and pdxfer was tried on {_VERSION_TRIED}"
    if differences := list(filter(None, map(_difference, _NAMED))):
        raise Unsupported(
            f"{versions}: {'; '.join(differences)}. Install that version, or choose another "
            "--disaggregation-transfer-backend."
        )
    if sglang.__version__ != _VERSION_TRIED:
        log.warning("%s.", versions)


def _difference(name: str) -> str | None:
    try:
        found = pkgutil.resolve_name(f"sglang.srt.{name}")
    except (ImportError, AttributeError) as error:
        return f"{name} is missing ({error})"
    expected = _NAMED[name]
    if expected and expected != (parameters := " ".join(inspect.signature(found).parameters)):
        return f"{name} takes ({parameters}), not ({expected})"
    return None
