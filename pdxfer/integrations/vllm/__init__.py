"""vLLM's V1 KV connector. docs/engines.md says how to load and configure it.

vLLM makes one connector in its scheduler and one in each worker. `connector.py` passes their hooks
to `scheduler/`, which decides what moves, and to `worker/`, which moves it. The two halves talk
only through the messages in `commands.py`, which travel with vLLM's steps.
"""

import contextlib

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from pdxfer.integrations.vllm.connector import PdxferConnector

__all__ = ["PdxferConnector"]

# MultiConnector finds the class behind a child's statistics in vLLM's registry alone.
with contextlib.suppress(ValueError):  # A plugin has registered it already.
    KVConnectorFactory.register_connector("PdxferConnector", __name__, "PdxferConnector")
