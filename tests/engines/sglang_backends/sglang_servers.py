"""Starts real SGLang servers and SGLang's router on a CPU, and talks to them."""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import requests
from serving import MODEL, PATIENCE, Process, free_port, until

ENVIRONMENT = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "SGLANG_CPU_OMP_THREADS_BIND": "0|1",  # Without it, each rank needs a NUMA node of its own.
    "TORCHDYNAMO_DISABLE": "1",  # Under TP, SGLang would compile a few functions for minutes.
    "PDXFER_KEY": "the-key-of-these-checks",
    # A server that finds a page missing while it is idle then exits.
    "SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_IDLE": "1",
}
# In float32 the order of additions, which differs with the batch, is too slight to change a token.
FLAGS = {
    "device": "cpu",
    "attention-backend": "torch_native",
    "dtype": "float32",
    "max-total-tokens": 4096,
    "context-length": 2304,
    "max-running-requests": 4,
    "page-size": 4,
    "chunked-prefill-size": 64,
    "enable-metrics": True,
    "skip-server-warmup": True,
    "sleep-on-idle": True,
}
THREADS = ThreadPoolExecutor(32)


def body(tokens, new_tokens=8, **fields):
    sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    return {"input_ids": tokens, "sampling_params": sampling, **fields}


def with_plugin(folder, module):
    """The environment in which SGLang loads a module of this folder as a plugin."""
    (package := folder / module / f"{module}-0.dist-info").mkdir(parents=True)
    (package / "METADATA").write_text(f"Name: {module}\nVersion: 0\n")
    entry = f"[sglang.srt.plugins]\n{module} = {module}:register\n"
    (package / "entry_points.txt").write_text(entry)
    folders = [package.parent, Path(__file__).parent, os.environ["PYTHONPATH"]]
    return {"PYTHONPATH": os.pathsep.join(map(str, folders))}


class Front(Process):
    """What takes SGLang's requests: a server or the router."""

    def __init__(self, log, arguments, environment=()):
        port = free_port()
        arguments = [*arguments, "--host=127.0.0.1", f"--port={port}"]
        super().__init__(log, port, arguments, ENVIRONMENT | dict(environment))

    def post(self, path, fields):
        return requests.post(self.url + path, json=fields, timeout=PATIENCE)

    def generate(self, fields):
        reply = self.post("/generate", fields)
        assert reply.ok, reply.text
        return reply.json()


class Server(Front):
    metric_prefix = "sglang:"

    def __init__(self, log, mode=None, backend="pdxfer", model=MODEL, environment=(), **flags):
        self.bootstrap_port = free_port()
        given = FLAGS | {"model-path": model}
        if mode:
            given["disaggregation-mode"], given["disaggregation-transfer-backend"] = mode, backend
        if mode == "prefill":
            given["disaggregation-bootstrap-port"] = self.bootstrap_port
        if mode == "decode":  # The default pins its memory with CUDA.
            given["disaggregation-decode-retraction-backup"] = "cpu_tensor"
        given |= {name.replace("_", "-"): value for name, value in flags.items()}
        options = [f"--{k}" if v is True else f"--{k}={v}" for k, v in given.items() if v]
        super().__init__(log, ["-m", "sglang.launch_server", *options], environment)

    def chunks_computed(self):
        return self.log.read_text().count("Prefill batch")

    def check_that_no_page_is_held(self):
        """SGLang empties its cache only when no request is left in any queue."""
        until(lambda: self.metric("pdxfer_requests_in_flight") == 0, f"the transfers of {self.log}")
        until(lambda: self.get("/v1/loads").json()["loads"][0]["num_used_tokens"] == 0, self.log)
        until(lambda: self.post("/flush_cache", {}).ok, f"{self.log} to be idle")
        assert self.metric("pdxfer_quarantined_blocks") == 0
        self.ready()


def router(log, prefill, decode):
    servers = ["--prefill", prefill.url, str(prefill.bootstrap_port), "--decode", decode.url]
    ports = [f"--prometheus-port={free_port()}", "--prometheus-host=127.0.0.1"]
    program = ["-m", "sglang_router.launch_router", "--pd-disaggregation"]
    return Front(log, [*program, *servers, *ports]).ready("/readiness")


def post_to_both(prefill, decode, fields):
    """Does what a router does. Returns the futures of prefill's and decode's replies."""
    meeting = {
        "bootstrap_host": "127.0.0.1",
        "bootstrap_port": prefill.bootstrap_port,
        "bootstrap_room": random.SystemRandom().randrange(1, 1 << 63),
    }
    return [THREADS.submit(one.post, "/generate", meeting | fields) for one in (prefill, decode)]


def generate_on_both(prefill, decode, fields):
    replies = [future.result() for future in post_to_both(prefill, decode, fields)]
    assert all(reply.ok for reply in replies), [reply.text for reply in replies]
    return replies[1].json()
