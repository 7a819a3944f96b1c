"""A small HTTP front for vLLM servers, which calls prefill and decode at once.

Decode then has blocks while prefill still computes, so that the KV goes by layer.
"""

from pdxfer.errors import Unsupported

try:
    from pdxfer.integrations.vllm_proxy.proxy import Proxy as Proxy
except ModuleNotFoundError as error:
    raise Unsupported("The proxy needs aiohttp: pip install 'pdxfer[proxy]'.") from error

__all__: list[str] = []  # it is used through `pdxfer proxy`
