"""What each model family calls its fields, and what it means by leaving one out.

These facts come from transformers' configuration classes. They are kept in families.json, which
scripts/list_families.py writes, so that a config.json can be read without transformers.
"""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# Older and rarer names of the fields that every family needs.
SPELLINGS = {
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads", "attention_heads"),
    "num_key_value_heads": (
        "num_kv_heads",
        "n_kv_heads",
        "n_head_kv",
        "multi_query_group_num",
        "num_attention_groups",
    ),
    "hidden_size": ("n_embd", "n_embed", "d_model"),
    "head_dim": ("kv_channels",),
    "dtype": ("torch_dtype",),
}

# Model types whose makers publish another family's architecture under a name of their own.
_SAME_AS = {"kimi_k2": "deepseek_v3", "deepseek_ref": "deepseek_v4"}


@dataclass(frozen=True)
class Family:
    """All the models that have one `model_type`."""

    name: str
    known: bool = False
    """Whether transformers has the family. If not, the other fields are empty."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)
    """For each other name of a field, the name under which the family saves it."""
    sections: Mapping[str, str] = field(default_factory=dict)
    """The usual family of each nested configuration, such as `text_config`."""
    rope: Mapping[str, Any] = field(default_factory=dict)
    """The RoPE parameters of a configuration that gives none."""


def family_named(model_type: str) -> Family:
    name = _SAME_AS.get(model_type, model_type)
    facts = _all_facts().get(name)
    return Family(name) if facts is None else Family(name, known=True, **facts)


@functools.cache
def _all_facts() -> dict[str, dict[str, Any]]:
    facts: dict[str, dict[str, Any]] = json.loads(Path(__file__).with_suffix(".json").read_bytes())
    return facts
