"""The SGLang plugin that adds `--disaggregation-transfer-backend pdxfer`.

Every SGLang process loads every installed plugin. This one lies outside the package, so that a
server that uses another back end imports nothing of pdxfer, and keeps SGLang's own classes.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

_NAME = "pdxfer"


def register() -> None:
    try:
        from sglang.srt.arg_groups.choices import add_disagg_transfer_backend_choices
        from sglang.srt.disaggregation.utils import (  # noqa: F401
            KVClassType,
            TransferBackend,
            get_kv_class,
        )
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType
    except ImportError as error:
        logging.getLogger(__name__).warning(
            "pdxfer's transfer back end is for SGLang 1.0, and is left out of this one: %s", error
        )
        return

    @functools.cache
    def member() -> Any:
        """SGLang asks for the member before it sets up disaggregation, in every process."""
        from pdxfer.integrations.sglang.transfer.internals import check_internals

        check_internals()
        from pdxfer.integrations.sglang.transfer.hooks import install

        install()
        ours: Any = object.__new__(TransferBackend)
        ours._name_, ours._value_ = _NAME.upper(), _NAME
        return ours

    def find_member(original: Callable[[object], Any], value: object) -> Any:
        return member() if value == _NAME else original(value)

    def find_class(original: Callable[..., Any], transfer_backend: Any, class_type: Any) -> Any:
        if transfer_backend.value != _NAME:
            return original(transfer_backend, class_type)
        from pdxfer.integrations.sglang.transfer.hooks import CLASSES

        return CLASSES[class_type.value]

    add_disagg_transfer_backend_choices([_NAME])
    # The enum of back ends is closed, but like any enum it asks `_missing_` about other values.
    utils = TransferBackend.__module__
    HookRegistry.register(f"{utils}.TransferBackend._missing_", find_member, HookType.AROUND)
    HookRegistry.register(f"{utils}.get_kv_class", find_class, HookType.AROUND)
