"""Writes families.json: what each configuration class of transformers means by an absent field.

Run it after an upgrade of transformers, and then the full check that docs/models.md describes.
"""

import dataclasses
import json
import sys
from pathlib import Path

import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto import modeling_auto

from pdxfer.cache.layout.pretrained import families
from pdxfer.cache.layout.pretrained.settings import is_ignored


def generating_types():
    """The model types that generate text."""
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return sorted({*causal, *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES})


def describe(config, found):
    """Adds the family of a default configuration to `found`, and the families of its sections."""
    kind = type(config)
    name = kind.model_type
    if not name or name in found:
        return
    inherited = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    defaults, sections = {}, {}
    found[name] = family = {"defaults": defaults}
    for field in dataclasses.fields(kind):
        value = vars(config).get(field.name)
        if isinstance(value, PreTrainedConfig):
            describe(value, found)
            sections[field.name] = type(value).model_type
        elif field.name not in inherited and not is_ignored(field.name):
            made = field.default_factory is not dataclasses.MISSING
            default = field.default_factory() if made else field.default
            saved = kind.attribute_map.get(field.name, field.name)
            defaults[saved] = None if default is dataclasses.MISSING else default
    if kind.is_encoder_decoder:
        family["defaults"] = {"is_encoder_decoder": True}
        return
    aliases = {alias: to for alias, to in kind.attribute_map.items() if not is_ignored(to)}
    rope = vars(kind()).get("rope_parameters") if "rope_parameters" in defaults else None
    family |= {"aliases": aliases, "sections": sections, "rope": rope}


def all_families():
    found = {}
    for name in generating_types():
        try:
            config = CONFIG_MAPPING[name]()
        except Exception as error:  # some have no defaults for their sections
            print(f"{name} is left out: {error!s:.80}", file=sys.stderr)
        else:
            describe(config, found)
    return {name: {k: v for k, v in found[name].items() if v} for name in sorted(found)}


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    lines = [
        f'"{name}":{json.dumps(family, sort_keys=True, separators=(",", ":"))}'
        for name, family in all_families().items()
    ]
    text = "{\n" + ",\n".join(lines) + "\n}\n"
    Path(families.__file__).with_suffix(".json").write_text(text)
