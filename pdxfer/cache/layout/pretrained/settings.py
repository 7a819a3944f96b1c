"""Derives `KVSpec.settings`: all that a configuration says about the values in a model's cache.

Every field counts unless it is known not to, so a field of a family that pdxfer has never seen
counts too. A field that counts needlessly keeps two servers apart, with an error that names it.
A field that was missed would give wrong text, with no error at all.

Stored pages are found by a hash of the settings, so a change in what this module gives for an
existing model turns that model's pages into misses.
"""

import contextlib
import hashlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from pdxfer.cache.layout.pretrained.config import Config, split_decoder
from pdxfer.cache.layout.pretrained.families import family_named
from pdxfer.cache.layout.pretrained.implied import implied_fields, with_one_spelling
from pdxfer.cache.layout.pretrained.layer_types import FULL, PATTERN_FIELDS, layer_types
from pdxfer.cache.layout.pretrained.rope import with_one_rope
from pdxfer.errors import InvalidArgument, PdxferError

_LONGEST_VALUE = 200
_IGNORED = re.compile(
    r"""
    # Where the file came from, and how it is loaded. The spec has a dtype of its own.
    _.* | architectures | auto_map | name_or_path | transformers_version | transformers\.js_config
    | tokenizer_class | (torch_)?dtype | unsloth_.* | torchscript | use_bfloat16 | is_llama_config
    | base_model_.*_plan | pretraining_tp | ep_size | chunk_size_feed_forward | attn_implementation
    | use_flash_att.* | use_mamba_kernels | use_(falcon_)?mambapy | use_associative_scan
    # What a forward pass returns, and what happens after the last layer.
    | use_cache | cache_implementation | return_dict | num_logits_to_keep | vocab_size
    | output_(attentions|hidden_states|router_logits|scores|past) | tie_(word_)?embeddings?
    | final_logit_softcapping | logits?_scal(e|ing) | lm_head_multiplier | summary_.*
    | id2label | label2id | num_labels | problem_type | finetuning_task | task_specific_params
    | (bos|eos|pad|sep|unk|decoder_start)_token_id
    # Draft layers, whose guesses the model verifies.
    | (.*_)?mtp(_.*)? | num_nextn_predict_layers
    # Training.
    | (.*_)?(dropout|pdrop|layerdrop)(_prob|_rate)? | (.*_)?initializer_(range|factor) | init_std
    | gradient_checkpointing | .*_loss_(coef|alpha|weight) | seq_aux | ignore_index | tf_legacy_loss
    | rescale_prenorm_residual
    # Generation, which older files describe here too.
    | do_sample | early_stopping | (max|min)_length | num_beams | num_beam_groups | typical_p
    | num_return_sequences | (diversity|length|repetition|exponential_decay_length)_penalty
    | (encoder_)?no_repeat_ngram_size | bad_words_ids | forced_(bos|eos)_token_id | prefix
    | (begin_)?suppress_tokens | remove_invalid_values | return_dict_in_generate
    """,
    re.VERBOSE,
)
# Older versions of transformers wrote these into every file. Any other value counts, because
# some families give such a name a meaning of their own.
_BOILERPLATE = {
    "add_cross_attention": False,
    "is_decoder": False,
    "is_encoder_decoder": False,
    "tie_encoder_decoder": False,
    "temperature": 1,
    "top_k": 50,
    "top_p": 1,
}
_SAMPLING = ("temperature", "top_k", "top_p")
# The tool that quantised a model signs its work here.
_QUANTISER_NOTES = ("producer", "version", "meta", "quantization_status")


def settings_of(config: Mapping[str, Any]) -> dict[str, str]:
    """The settings of a config.json, or of `to_dict()` of a configuration in transformers.

    Two spellings of one model give the same settings. A nested field has a dotted name, and a
    long value is cut short and ends with its digest. No family is refused.
    """
    try:
        decoder, outer = split_decoder("the model", config)
        fields = _decoder_fields(decoder)
        for name, value in (_fields(outer) if outer else {}).items():
            if name not in fields:
                fields[name] = value
            elif value != fields[name] and name != "model_type":
                fields[f"outer.{name}"] = value
        return dict(sorted(_flattened("", fields)))
    except RecursionError:
        raise InvalidArgument("The model's configuration is nested too deeply.") from None


def is_ignored(field: str) -> bool:
    """Whether a field of this name is known to leave the cache's values alone."""
    return bool(_IGNORED.fullmatch(field))


def _decoder_fields(config: Config) -> dict[str, Any]:
    # What cannot be understood stays as it was written, and so it still counts.
    kinds = None
    with contextlib.suppress(PdxferError):
        config = with_one_spelling(config)
        kinds = layer_types(config)
    fields = _fields(config)
    if kinds is None or not config.family.known:
        return fields
    for name in (*PATTERN_FIELDS, config.saved_name("layer_types")):
        fields.pop(name, None)
    if set(kinds) == {FULL} and config.flag("use_sliding_window") is False:
        fields.pop("sliding_window", None)
    return fields | {config.saved_name("num_hidden_layers"): len(kinds), "layer_types": kinds}


def _fields(config: Config) -> dict[str, Any]:
    """The fields that count, of the model or of one of its sections."""
    fields, family = config.fields, config.family
    with contextlib.suppress(PdxferError):
        fields = with_one_rope(config)
    absent: dict[str, Any] = {name: {} for name in family.sections if not fields.get(name)}
    fields = fields | implied_fields(config) | absent
    fields.pop("text_config", None)  # `split_decoder` has taken it out
    counted: dict[str, Any] = {"model_type": family.name}
    for name, value in fields.items():
        if name == "model_type" or is_ignored(str(name)):
            continue
        is_foreign = name in _BOILERPLATE and name not in family.defaults
        if is_foreign and (value == _BOILERPLATE[name] or (family.known and name in _SAMPLING)):
            continue
        if name == "quantization_config" and isinstance(value, dict):
            value = {key: one for key, one in value.items() if not _is_note(key, one)}
        elif isinstance(value, dict) and (name in family.sections or "model_type" in value):
            inner = family_named(str(value.get("model_type") or family.sections.get(name)))
            if inner.name == family.name and name in family.sections:
                inner = family_named(family.sections[name])  # the file repeats the outer type
            value = _fields(Config(config.name, inner, value))
        counted[str(name)] = value
    return counted


def _is_note(name: str, value: Any) -> bool:
    # AWQ's `version` is no release number: it names the kernel's layout of the weights.
    return name in _QUANTISER_NOTES and str(value).lower() not in ("gemm", "gemv")


def _flattened(prefix: str, fields: Mapping[Any, Any]) -> Iterator[tuple[str, str]]:
    for name, value in fields.items():
        value, name = _plain(value), f"{prefix}{name}"[:_LONGEST_VALUE]
        # A table with an entry for each module would make thousands of settings.
        if isinstance(value, dict) and name.count(".") < 2 and len(value) <= 64:
            yield from _flattened(f"{name}.", value)
        elif value not in (None, [], {}):
            yield name or '""', _as_text(value)


def _plain(value: Any) -> Any:
    """One form for what JSON, Python and transformers each write in their own way."""
    if isinstance(value, Mapping):
        if set(value) == {"__float__"}:
            return str(value["__float__"])
        return {str(name): _plain(one) for name, one in value.items() if one is not None}
    if isinstance(value, list | tuple):
        return [_plain(one) for one in value]
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if isinstance(value, float):
        return int(value) if value.is_integer() else json.dumps(value)
    if value is None or isinstance(value, int):
        return value
    return str(getattr(value, "value", value)).removeprefix("torch.")  # enums and dtypes too


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        runs = [(_as_text(one), len(list(run))) for one, run in itertools.groupby(value)]
        text = f"[{', '.join(one if count == 1 else f'{count} x {one}' for one, count in runs)}]"
    else:
        text = value if isinstance(value, str) else json.dumps(value, sort_keys=True)
    if len(text) <= _LONGEST_VALUE:
        return text
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]
    return f"{text[:100]}... (SHA-256 {digest})"
