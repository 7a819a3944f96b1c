"""`make vllm-wait`: from the end of prefill's forward pass to decode's first step."""

import statistics
import sys
import tempfile
from pathlib import Path

from serving import free_port, prompt
from vllm_servers import pdxfer_config, proxy, vllm

TOKENS = 2000
RUNS = int(sys.argv[1]) if len(sys.argv) > 1 else 5


def start(folder, name, config):
    return vllm(
        *(folder / f"{name}.log", config, "--scheduler-cls=stopwatch.Stopwatch"),
        dtype="bfloat16",
        STOPWATCH=str(folder / name),
        VLLM_NIXL_SIDE_CHANNEL_PORT=str(free_port()),
    )


def last(path, event):
    return max(float(line.split()[1]) for line in path.read_text().splitlines() if event in line)


def measure(label, folder, decode, complete):
    for seed in range(2):  # shakes hands, and tells the proxy where prefill's ranks are
        complete(prompt(200, f"{label} warm-up {seed}"))
    waits, computed = [], decode.computed_tokens()
    for run in range(RUNS):
        complete(prompt(TOKENS, f"{label} {run}"))
        began = last(folder / "decode", "first_step")
        waits.append((began - last(folder / "prefill", "forward_ended")) * 1000)
    assert decode.computed_tokens() - computed <= RUNS, "decode computed a prompt"
    median = statistics.median(waits)
    print(f"{label:32}{median:7.1f} ms   ({min(waits):.1f} to {max(waits):.1f})", flush=True)
    return median


def prefill_first(prefill, decode):
    def complete(tokens):
        reply = prefill.post(tokens, max_tokens=1, kv_transfer_params={"do_remote_decode": True})
        decode.complete(tokens, max_tokens=1, kv_transfer_params=reply.json()["kv_transfer_params"])

    return complete


def main(folder):
    print(f"Medians of {RUNS} prompts of {TOKENS} tokens, in bfloat16")
    nixl = {"kv_connector": "NixlConnector", "kv_buffer_device": "cpu"}
    with (
        start(folder, "prefill", nixl | {"kv_role": "kv_producer"}) as prefill,
        start(folder, "decode", nixl | {"kv_role": "kv_consumer"}) as decode,
    ):
        complete = prefill_first(prefill.ready(), decode.ready())
        theirs = measure("NixlConnector, prefill first", folder, decode, complete)
    with (
        start(folder, "prefill", pdxfer_config("kv_producer")) as prefill,
        start(folder, "decode", pdxfer_config("kv_consumer")) as decode,
        proxy(folder / "proxy.log", prefill.ready(), decode.ready()) as front,
    ):
        measure("pdxfer, prefill first", folder, decode, prefill_first(prefill, decode))
        front.ready()
        ours = measure(
            "pdxfer, by layer", folder, decode, lambda t: front.complete(t, max_tokens=1)
        )
    print(f"By layer, pdxfer waits {ours / theirs:.2f} times as long as NixlConnector.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
