"""pdxfer._cuda, which an install without nvcc lacks."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["cuda"]

if TYPE_CHECKING:
    from pdxfer import _cuda as cuda
else:

    class _OnUse:
        def __getattr__(self, name: str) -> Any:
            """Raises ImportError if it was not built."""
            return getattr(importlib.import_module("pdxfer._cuda"), name)

    cuda = _OnUse()
