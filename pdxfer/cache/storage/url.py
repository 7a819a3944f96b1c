"""The URL that chooses a back end and sets its options."""

import os
import re
from urllib.parse import parse_qsl, unquote, urlsplit

from pdxfer.checks import flag, positive_number, whole_number
from pdxfer.errors import InvalidArgument

_OPTION = r"\s*[\w-]+\s*="
_SCHEME_WITHOUT_SLASHES = re.compile(r"(mooncake|hf3fs):(?!//)", re.IGNORECASE)


class StorageUrl:
    """`scheme://location/path?option=value`, in its parts. A folder alone means `file://`."""

    scheme: str
    location: str
    path: str
    options: dict[str, str]

    def __init__(self, url: str | os.PathLike[str]) -> None:
        text = os.fsdecode(url).strip() if isinstance(url, str | os.PathLike) else ""
        if not text or "\0" in unquote(text):
            raise InvalidArgument(f"storage is {url!r}, and must be a URL such as file:///mnt/kv.")
        if scheme := _SCHEME_WITHOUT_SLASHES.match(text):
            raise InvalidArgument(
                f"storage is {url!r}, and must start with {scheme[1].lower()}://."
            )
        if "://" in text.partition("?")[0] or text.lower().startswith("file:"):
            try:
                parts = urlsplit(text, allow_fragments=False)
            except ValueError as error:
                raise InvalidArgument(f"storage is {url!r}, which is no URL: {error}.") from None
            self.scheme, self.location, query = parts.scheme, parts.netloc, parts.query
            self.path = unquote(parts.path)
        else:
            # A folder's name may have a question mark, so only "?name=" starts the options.
            self.path, query, *_ = *re.split(rf"\?(?={_OPTION})", text, maxsplit=1), ""
            self.scheme, self.location = "file", ""
        self.options = dict(parse_qsl(query, keep_blank_values=True))

    def _allow(self, *names: str) -> None:
        """Gives the options one spelling, and refuses others, which are likely typing errors."""
        self.options = {
            name.strip().lower().replace("-", "_"): value for name, value in self.options.items()
        }
        if unknown := [name for name in self.options if name not in names]:
            raise InvalidArgument(
                f"{self.scheme}:// has no option {unknown[0]!r}. It has {', '.join(names)}."
            )
        if stray := re.search(f"[&;,]({'|'.join(names)})=", self.path, re.IGNORECASE):
            raise InvalidArgument(
                f"The storage's path is {self.path!r}. To set {stray[1]}, start the options with ?."
            )

    def _flag(self, name: str, default: bool) -> bool:
        return flag(f"The option {name}", self.options.get(name, default))

    def _timeout(self) -> float:
        """In seconds. More than a day is of no use, and too much for some clocks."""
        return min(positive_number("The option timeout", self.options.get("timeout", 30)), 86_400)

    def _number(self, name: str, default: int, most: int) -> int:
        return whole_number(f"The option {name}", self.options.get(name, default), 1, most)
