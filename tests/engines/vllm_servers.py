"""Starts real vLLM servers, proxies and routers on loopback, and talks to them."""

import json
import os
import time
from pathlib import Path

import requests
from serving import MODEL, PATIENCE, Process, free_port, until

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_SERVER_DEV_MODE": "1",  # for /reset_prefix_cache
    "PYTHONPATH": os.pathsep.join((str(Path(__file__).parent), str(ROOT))),
}


def pdxfer_config(role, **extra):
    return {
        "kv_connector": "PdxferConnector",
        "kv_connector_module_path": "pdxfer.integrations.vllm",
        "kv_role": role,
        "kv_connector_extra_config": extra,
    }


class Server(Process):
    """`arguments` follow `python`, with PORT for the port."""

    metric_prefix = "vllm:"

    def __init__(self, log, *arguments, **environment):
        port = free_port()
        arguments = [str(one).replace("PORT", str(port)) for one in arguments]
        super().__init__(log, port, arguments, ENVIRONMENT | environment)

    def post(self, tokens, stream=False, **fields):
        body = {"model": MODEL, "prompt": tokens, "temperature": 0, "max_tokens": 12, **fields}
        body |= {"stream": stream, "ignore_eos": True}
        url = f"{self.url}/v1/completions"
        return requests.post(url, json=body, stream=stream, timeout=PATIENCE)

    def complete(self, tokens, **fields):
        reply = self.post(tokens, **fields)
        assert reply.ok, reply.text
        return reply.json()["choices"][0]["text"]

    def computed_tokens(self):
        return self.metric("prompt_tokens_by_source_total", source="local_compute")

    def wait_until_all_is_stored(self):
        def is_stored():
            self.post([5, 6], max_tokens=1)  # An idle server's metrics stand still.
            time.sleep(1)  # A busy one's are read once a second.
            self.post([5, 6], max_tokens=1)
            return not self.metric("pdxfer_cache_pages", state="held")

        self.wait_until_no_block_is_held()
        until(is_stored, f"the backups of {self.log}")

    def wait_until_no_block_is_held(self):
        until(lambda: self.metric("kv_cache_usage_perc") == 0, f"the blocks of {self.log}")


def vllm(log, transfer=None, *options, model=MODEL, dtype="float32", **environment):
    return Server(
        *(log, "-m", "vllm.entrypoints.openai.api_server", "--model", model, "--dtype", dtype),
        f"--served-model-name={MODEL}",
        *("--host=127.0.0.1", "--port=PORT", "--max-model-len=2304", "--enforce-eager"),
        *("--kv-cache-memory-bytes=268435456", "--gpu-memory-utilization=0.1", *options),
        *(("--kv-transfer-config", json.dumps(transfer)) if transfer else ()),
        **environment,
    )


def proxy(log, prefill, decode):
    return Server(
        *(log, "-c", "import pdxfer.cli; pdxfer.cli.main()", "proxy", "--listen=127.0.0.1:PORT"),
        *("--prefill", prefill.url, "--decode", decode.url),
    )


def router(log, prefill, decode, *options, bootstrap_port=None):
    """vllm-router, as PyPI has it."""
    return Server(
        *(log, "-m", "vllm_router.launch_router", "--vllm-pd-disaggregation", *options),
        *("--host=127.0.0.1", "--port=PORT", f"--prometheus-port={free_port()}"),
        *("--decode", decode.url, "--prefill", prefill.url, *filter(None, [bootstrap_port])),
    )
