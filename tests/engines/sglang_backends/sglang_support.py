"""What the tests of both of SGLang's back ends need."""

import contextlib
import importlib.util
import json
import socket
import subprocess
from pathlib import Path

import pytest
from cache_support import eventually
from serving import free_port
from sglang.srt.runtime_context import get_context

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 512,
    "vocab_size": 128,
}


def model_folder(folder, **fields):
    """A model that has a configuration and no weights."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(LLAMA | fields))
    return str(folder)


def server_args(model, **flags):
    """Within this context the process has the arguments of a server, as SGLang's own tests do."""
    return get_context().override_server_args(model_path=model, device="cpu", **flags)


def answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def skip_unless_isolated(what):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip(f"{what} listens on every interface, so it runs only under make/sglang.mk")


@contextlib.contextmanager
def mooncake_master(*flags):
    skip_unless_isolated("Mooncake")
    port = free_port()
    program = Path(importlib.util.find_spec("mooncake").origin).with_name("mooncake_master")
    command = [program, f"--rpc_port={port}", f"--metrics_port={free_port()}", *flags]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as master:
        try:
            eventually(lambda: answers(port))
            yield f"127.0.0.1:{port}"
        finally:
            master.kill()
