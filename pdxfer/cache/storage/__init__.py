"""Storage for pages, chosen by URL. docs/storage.md says how to add a back end."""

import importlib
from importlib.metadata import entry_points
from os import PathLike

from pdxfer.cache.host.pages import Buffers
from pdxfer.cache.storage.base import BuffersInUse, PageFormat, Part, Storage, Usage
from pdxfer.cache.storage.url import StorageUrl
from pdxfer.errors import InvalidArgument, Unsupported

__all__ = [
    "Buffers",
    "BuffersInUse",
    "PageFormat",
    "Part",
    "Storage",
    "StorageUrl",
    "Usage",
    "open_storage",
]

_BUILT_IN = {"file": "FileStorage", "hf3fs": "Hf3fsStorage", "mooncake": "MooncakeStorage"}


def open_storage(url: str | PathLike[str]) -> Storage:
    """The back end for a URL's scheme. A plain path means `file://`."""
    parsed = StorageUrl(url)
    if parsed.scheme in _BUILT_IN:
        module = importlib.import_module(f"{__name__}.{parsed.scheme}")
        backend = getattr(module, _BUILT_IN[parsed.scheme])
    elif parsed.scheme in (plugins := entry_points(group="pdxfer.storage")).names:
        try:
            backend = plugins[parsed.scheme].load()
        except (ImportError, AttributeError) as error:
            raise Unsupported(f"The plug-in for {parsed.scheme}:// is broken: {error}") from error
    else:
        known = ", ".join(f"{name}://" for name in sorted({*_BUILT_IN, *plugins.names}))
        raise InvalidArgument(f"The storage is {parsed.scheme}://, and must be one of {known}.")
    storage: Storage = backend(parsed)
    return storage
