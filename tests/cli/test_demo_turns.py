import re
from pathlib import Path

import pytest
from programs import invoke
from small_models import one_thread

pytestmark = pytest.mark.slow


@one_thread()
def demo(*options):
    """The parent is this process, which has loaded transformers already."""
    result = invoke("demo", *options, OMP_NUM_THREADS="1")
    assert result.exit_code == 0, result.output
    return result.output


def converse(storage):
    """For each turn: prefill's tokens from the host, storage and the model, and then decode's."""
    options = ("--model", "tiny", "--turns", 3, "--max-new-tokens", 24, "--storage", storage)
    output = demo(*options)
    assert "All 72 tokens equal those of a one-process run with no cache" in output
    rows = re.findall(r"prefill([\d ]+)computed\s+decode([\d ]+)received, (\d+) KiB.* ms", output)
    counts = [tuple(map(int, " ".join(row).split())) for row in rows]
    assert all(kib == 8 * received for *_, received, kib in counts)  # a token has 8 KiB
    return [row[:-1] for row in counts]


def test_a_hybrid_model_goes_on_from_the_state_in_which_the_last_turn_ended():
    options = ("--model", "tiny-hybrid", "--turns", 3, "--max-new-tokens", 8)
    output = demo(*options)
    assert "All 24 tokens equal those of a one-process run with no cache" in output
    # The prompts have 46, 77 and 103 tokens, and an answer's last token is never computed.
    assert re.findall(r"(?:prefill|decode) +(\d+)", output) == ["0", "0", "53", "53", "84", "84"]


def test_both_roles_reuse_each_others_pages_and_a_second_run_hits_at_once(tmp_path):
    before = set(Path("/dev/shm").glob("pdxfer-demo-*"))
    # Prefill's 64 and 112 include tokens that only decode has computed.
    assert converse(tmp_path) == [
        (0, 0, 46, 0, 0, 46),
        (64, 0, 29, 64, 0, 29),
        (112, 0, 23, 112, 0, 23),
    ]
    assert converse(tmp_path) == [
        (0, 32, 14, 32, 0, 14),
        (64, 16, 13, 80, 0, 13),
        (112, 16, 7, 128, 0, 7),
    ]
    assert set(Path("/dev/shm").glob("pdxfer-demo-*")) <= before
