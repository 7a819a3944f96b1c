"""The URL that chooses a back end and sets its options."""

import os
from urllib.parse import parse_qsl, unquote, urlsplit

from pdxfer.errors import InvalidArgument

_FLAGS = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}


class StorageUrl:
    """`scheme://location/path?option=value`, in its parts."""

    scheme: str
    location: str
    path: str
    options: dict[str, str]

    def __init__(self, url: str | os.PathLike[str]) -> None:
        text = os.fspath(url).strip() if isinstance(url, str | os.PathLike) else ""
        if not text or "\0" in unquote(text):
            raise InvalidArgument(f"storage is {url!r}, and must be a URL such as file:///mnt/kv.")
        self.scheme, self.location, self.path = "file", "", text
        self.options = {}
        if "://" in text or text.lower().startswith("file:"):
            try:
                parts = urlsplit(text, allow_fragments=False)
            except ValueError as error:
                raise InvalidArgument(f"storage is {url!r}, which is no URL: {error}.") from None
            self.scheme, self.location, self.path = parts.scheme, parts.netloc, unquote(parts.path)
            self.options = dict(parse_qsl(parts.query, keep_blank_values=True))

    def _allow(self, *names: str) -> None:
        """Refuses any other option, which is likely a typing error."""
        if unknown := [name for name in self.options if name not in names]:
            raise InvalidArgument(
                f"{self.scheme}:// has no option {unknown[0]!r}. It has {', '.join(names)}."
            )

    def _flag(self, name: str, default: bool) -> bool:
        value = self.options.get(name, str(default))
        if value.lower() not in _FLAGS:
            raise InvalidArgument(f"The option {name} is {value!r}, and must be true or false.")
        return _FLAGS[value.lower()]

    def _number(self, name: str, default: int, most: int) -> int:
        value = self.options.get(name, str(default))
        if not value.isdecimal() or len(value) > 20 or not 1 <= int(value) <= most:
            raise InvalidArgument(f"The option {name} is {value!r}, and must be 1 to {most}.")
        return int(value)
