"""The wait from the end of prefill's last forward pass to the start of decode's first.

Each back end gets a pair of real servers with SmolLM2, and one request at a time.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from serving import prompt
from sglang_servers import Server, body, generate_on_both, with_plugin

BACK_ENDS = ("pdxfer", "mooncake_tcp")


def measure(folder, plugin, backend, lengths, repeats):
    """The median wait for each length, and the tokens that came."""
    passes = {mode: folder / f"{backend}-{mode}.passes" for mode in ("prefill", "decode")}

    def server(mode):
        environment = plugin | {"STOPWATCH_FILE": str(passes[mode])}
        log = folder / f"{backend}-{mode}.log"
        return Server(log, mode, backend, environment=environment, **flags)

    def wait(tokens, seed):
        for file in passes.values():
            file.write_text("")
        reply = generate_on_both(prefill, decode, body(prompt(tokens, seed), new_tokens=2))
        outputs.append(reply["output_ids"])
        ended, began = (passes[mode].read_text().split() for mode in ("prefill", "decode"))
        return float(began[0]) - float(ended[-1])

    flags, outputs = {"page_size": 16, "chunked_prefill_size": 2048, "sleep_on_idle": False}, []
    with server("prefill") as prefill, server("decode") as decode:
        prefill.ready(), decode.ready()
        wait(32, 0)  # The first request also connects.
        waits = [[wait(tokens, tokens + n) for n in range(repeats)] for tokens in lengths]
    return list(map(statistics.median, waits)), outputs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[128, 512, 2048])
    parser.add_argument("--repeats", type=int, default=5)
    given = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="sglang-wait-"))
    print(f"The servers' logs are in {folder}.")
    plugin = with_plugin(folder, "sglang_stopwatch")
    (ours, our_tokens), (theirs, their_tokens) = (
        measure(folder, plugin, backend, given.tokens, given.repeats) for backend in BACK_ENDS
    )
    assert our_tokens == their_tokens
    print("| Tokens | pdxfer, ms | Mooncake over TCP, ms | Ratio |\n|---|---|---|---|")
    for tokens, one, other in zip(given.tokens, ours, theirs, strict=True):
        print(f"| {tokens} | {one * 1e3:.1f} | {other * 1e3:.1f} | {one / other:.2f} |")


if __name__ == "__main__":
    main()
