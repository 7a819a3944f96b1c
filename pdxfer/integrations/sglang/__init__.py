"""SGLang's storage back end and transfer back end. docs/sglang.md says how to load them.

Every SGLang process imports this package for its plugin, so nothing is imported before its use.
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
