"""SGLang's storage back end and transfer back end. docs/sglang.md says how to load them.

A server may use either without the other, so neither is imported before its use.
"""

from typing import TYPE_CHECKING

__all__ = ["PdxferStorage"]

if TYPE_CHECKING:
    from pdxfer.integrations.sglang.storage import PdxferStorage
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from pdxfer.integrations.sglang.storage import PdxferStorage

        return PdxferStorage
