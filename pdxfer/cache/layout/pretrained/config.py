"""A model's configuration, with one name for each field and its family's defaults filled in."""

from collections.abc import Mapping
from typing import Any

from pdxfer.cache.layout.pretrained.families import SPELLINGS, Family, family_named
from pdxfer.cache.layout.spec import MAX_LAYERS
from pdxfer.checks import whole_number
from pdxfer.errors import InvalidArgument, Unsupported

DECODER_SECTIONS = ("text_config", "llm_config", "language_config")


class Config:
    """The fields of one model, or of one section of a model such as its vision encoder."""

    def __init__(self, name: str, family: Family, fields: Mapping[str, Any]) -> None:
        self.name, self.family = name, family
        self.given = _under_saved_names(family, fields)
        """Only what the configuration says itself."""
        self.fields = {**family.defaults, **self.given}

    @property
    def title(self) -> str:
        """What an error calls the model."""
        return f"{self.name} ({self.family.name})"

    @property
    def layers(self) -> int:
        return self.need("num_hidden_layers", MAX_LAYERS)

    def replace(self, **fields: Any) -> "Config":
        return Config(self.name, self.family, self.given | _under_saved_names(self.family, fields))

    def saved_name(self, field: str) -> str:
        return self.family.aliases.get(field, field)

    def get(self, field: str) -> Any:
        return self.fields.get(self.saved_name(field))

    def number(self, field: str, least: int = 1, most: int | None = None) -> int | None:
        if (value := self.get(field)) is None:
            return None
        return whole_number(f"{field} of {self.title}", as_number(value), least, most)

    def need(self, field: str, most: int | None = None) -> int:
        if (number := self.number(field, most=most)) is None:
            raise self.refusal(f"no {field}")
        return number

    def flag(self, field: str) -> bool | None:
        if (value := self.get(field)) not in (None, True, False):
            raise InvalidArgument(f"{field} of {self.title} is {value!r}, not true or false.")
        return None if value is None else bool(value)

    def section(self, field: str) -> dict[str, Any]:
        """A nested object, which is empty if the field is absent."""
        if not isinstance(value := self.get(field) or {}, dict):
            raise InvalidArgument(f"{field} of {self.title} is {value!r:.80}, not an object.")
        return value

    def listed(self, field: str) -> list[Any] | None:
        if not isinstance(value := self.get(field), list | tuple | None):
            raise InvalidArgument(f"{field} of {self.title} is {value!r:.80}, not a list.")
        return None if value is None else list(value)

    def by_layer(self, field: str) -> list[Any] | None:
        """A list with an entry for each layer. Entries after those are for draft layers."""
        if (entries := self.listed(field)) is None:
            return None
        if len(entries) < self.layers:
            raise InvalidArgument(
                f"{field} of {self.title} is {entries!r:.200}, and must have an entry for each of "
                f"its {self.layers} layers."
            )
        return entries[: self.layers]

    def refusal(self, what: str) -> Unsupported:
        return Unsupported(
            f"{self.title} has {what}, so its cache cannot be worked out. Describe it with "
            "KVSpec(...)."
        )


def split_decoder(name: str, config: Mapping[str, Any]) -> tuple[Config, Config | None]:
    """The language model's configuration, and that of a multimodal model around it, if any."""
    family = family_named(str(config.get("model_type") or "no model_type"))
    usual = family.sections.get("text_config")
    for section in DECODER_SECTIONS:
        if isinstance(inner := config.get(section), dict):
            decoder = family_named(str(inner.get("model_type") or usual or family.name))
            # Some files repeat the outer model_type in the section.
            decoder = family_named(decoder.sections.get("text_config", decoder.name))
            rest = {field: value for field, value in config.items() if field != section}
            return Config(name, decoder, inner), Config(name, family, rest)
    if not usual:
        return Config(name, family, config), None
    # Older files of multimodal families have the language model's fields at the top.
    own = {"model_type", *family.defaults, *family.aliases, *family.sections}
    outer = {field: value for field, value in config.items() if field in own}
    inner = {field: value for field, value in config.items() if field not in own}
    return Config(name, family_named(usual), inner), Config(name, family, outer)


def as_number(value: Any) -> Any:
    """32 for "32" and 32.0, which tools that rewrite JSON leave behind."""
    if isinstance(value, str) and value.strip().isdecimal() and len(value) < 20:
        return int(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _under_saved_names(family: Family, written: Mapping[str, Any]) -> dict[str, Any]:
    fields = dict(written)
    for usual, others in SPELLINGS.items():
        saved = family.aliases.get(usual, usual)
        for other in others:
            is_own_field = other in family.defaults or other in family.aliases
            if is_own_field or fields.get(other) is None:
                continue
            if fields.get(usual) is None and fields.get(saved) is None:
                fields[usual] = fields.pop(other)
    for alias, saved in family.aliases.items():
        # As in transformers, the alias wins where a file has both.
        if (value := fields.pop(alias, None)) is not None:
            fields[saved] = value
    return fields
