"""vLLM's V1 KV connector. docs/engines.md says how to load and configure it."""

from pdxfer.integrations.vllm.connector import PdxferConnector

__all__ = ["PdxferConnector"]
