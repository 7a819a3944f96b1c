"""What pages are called in Mooncake. docs/storage.md has the table."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal
from urllib.parse import quote

from pdxfer.cache.storage.base import PageFormat, Part
from pdxfer.errors import Unsupported

_OBJECT_NAMES = {"latent": "k", "draft_latent": "draft_k"}


@dataclass(frozen=True)
class KeyScheme:
    """One way to name objects. A page has an object for each of its parts."""

    name: Literal["pdxfer2", "pdxfer1", "sglang"]
    tag: str | None

    @property
    def has_checksum(self) -> bool:
        """Whether each object ends with a checksum of its name and bytes."""
        return self.name == "pdxfer2"

    def objects(self, form: PageFormat, keys: Sequence[bytes]) -> list[str]:
        """The names of all objects, page after page."""
        suffixes = self.suffixes(form)
        return [page + suffix for page in self.pages(form, keys) for suffix in suffixes]

    def pages(self, form: PageFormat, keys: Sequence[bytes]) -> list[str]:
        prefix = self._prefix(form)
        return [prefix + key.hex() for key in keys]

    def suffixes(self, form: PageFormat) -> list[str]:
        return [
            f"_{self._owner(form, part)}_{quote(_OBJECT_NAMES.get(part.name, part.name))}"
            for part in form.parts
        ]

    def pattern(self, form: PageFormat | None) -> str:
        """A regular expression for the objects of one format, or of all."""
        if form is None and self.name == "sglang":
            raise Unsupported("With keys=sglang, nothing tells pdxfer's objects from others'.")
        prefix = self._prefix(form) if form else f"{self._tag_prefix}{self.name}-"
        # The master's regular expressions are ECMAScript's, where only these may be escaped.
        return "^" + re.sub(r"[\\^$.*+?()[\]{}|]", r"\\\g<0>", prefix)

    @property
    def _tag_prefix(self) -> str:
        return "" if self.tag is None else f"{self.tag}_"

    def _prefix(self, form: PageFormat) -> str:
        model = form.model.replace("/", "-")
        if self.name == "sglang":
            return f"{self._tag_prefix}{model}-dtype_{form.dtype}_"
        return f"{self._tag_prefix}{self.name}-{form.fingerprint}_{quote(model)}_"

    def _owner(self, form: PageFormat, part: Part) -> str:
        if self.name == "sglang":
            stage = form.shard.pp_rank if form.shard.pp_size > 1 else None
            return "_".join(str(rank) for rank in (part.rank, stage) if rank is not None)
        # The fingerprint has the layers and the number of heads in a part, so it is enough to say
        # which range of heads this is.
        return str(part.heads.start // len(part.heads)) if part.heads else ""
