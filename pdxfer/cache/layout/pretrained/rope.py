"""Gathers a configuration's RoPE parameters into the one form that transformers 5 saves."""

from collections.abc import Mapping
from typing import Any

from pdxfer.cache.layout.pretrained.config import Config
from pdxfer.cache.layout.pretrained.layer_types import FULL, SLIDING

_ORIGINAL_LENGTH = "original_max_position_embeddings"
# Where older files keep a parameter, outside `rope_scaling`.
_OUTSIDE = {
    "rope_theta": ("rope_theta", "rotary_emb_base"),
    "partial_rotary_factor": ("partial_rotary_factor", "rotary_pct"),
}
_THETA_FIELDS = {
    FULL: ("global_rope_theta", "rope_theta"),
    SLIDING: ("rope_local_base_freq", "local_rope_theta"),
    "main": ("rope_theta",),
    "compress": ("compress_rope_theta",),
}
_TYPE_NAMES = {"mrope": "default", "su": "longrope", "deepseek_yarn": "yarn"}
# Values that mean the same as leaving the parameter out.
_NEUTRAL = {"partial_rotary_factor": 1, "beta_fast": 32, "beta_slow": 1, "truncate": True}


def with_one_rope(config: Config) -> dict[str, Any]:
    """The configuration's fields, with those about RoPE moved into `rope_parameters`.

    A field that contradicts `rope_parameters` stays where it is, and so still counts: engines
    differ in which of the two they follow.
    """
    fields, usual = dict(config.fields), config.family.rope
    given = config.section("rope_parameters") or config.section("rope_scaling")
    if given == config.section("rope_scaling") or not config.section("rope_scaling"):
        fields.pop("rope_scaling", None)
    if not (given or usual or fields.get("rope_theta")):
        return fields
    moved: set[str] = set()

    def complete(own: Mapping[str, Any], default: Mapping[str, Any], kind: str) -> dict[str, Any]:
        places = _OUTSIDE | ({"rope_theta": _THETA_FIELDS[kind]} if kind in _THETA_FIELDS else {})
        rope = dict(own or {name: default[name] for name in default if name not in places})
        for name, outside in places.items():
            found = next((field for field in outside if fields.get(field) is not None), None)
            rope.setdefault(name, fields[found] if found else default.get(name))
            if found and fields[found] == rope[name]:
                moved.add(found)
        if default.get("rope_type") == "axial":  # vision encoders have no other kind
            rope["rope_type"] = "axial"
        return _in_usual_terms(rope, config)

    if _is_by_kind(given) or _is_by_kind(usual):
        # An older file scales only the layers that see the whole context.
        by_kind = given if _is_by_kind(given) else {kind: usual[kind] and {} for kind in usual}
        if given and not _is_by_kind(given):
            by_kind["compress" if "compress" in usual else FULL] = given
        defaults = usual if _is_by_kind(usual) else {}
        ropes = {
            kind: complete(own, defaults.get(kind) or {}, kind) if isinstance(own, dict) else own
            for kind, own in by_kind.items()
        }
        fields["rope_parameters"] = ropes
        all_ropes = [rope for rope in ropes.values() if isinstance(rope, dict)]
    else:
        fields["rope_parameters"] = complete(given, usual, "")
        all_ropes = [fields["rope_parameters"]]
    if config.family.known and not any(map(_reads_context_length, all_ropes)):
        moved.add(config.saved_name("max_position_embeddings"))
    return {name: value for name, value in fields.items() if name not in moved}


def _is_by_kind(rope: Mapping[str, Any]) -> bool:
    """Whether each kind of layer has parameters of its own."""
    return any(isinstance(value, dict) for value in rope.values())


def _in_usual_terms(rope: dict[str, Any], config: Config) -> dict[str, Any]:
    older_name = rope.pop("type", None)
    kind = str(rope.get("rope_type") or older_name or "default")
    rope["rope_type"] = kind = _TYPE_NAMES.get(kind, kind)
    if kind in ("llama3", "yarn", "longrope"):
        length = config.get(_ORIGINAL_LENGTH) or config.get("max_position_embeddings")
        rope.setdefault(_ORIGINAL_LENGTH, length)
    return {name: value for name, value in rope.items() if _NEUTRAL.get(name) != value}


def _reads_context_length(rope: Mapping[str, Any]) -> bool:
    """Whether the frequencies depend on `max_position_embeddings`."""
    if rope["rope_type"] == "yarn":
        return rope.get("factor") is None
    return rope["rope_type"] not in ("default", "linear", "llama3", "proportional")
