"""Every Python example in the README and the docs runs, and they link only to what exists.

docs/contributing.md says how to write an example, and example_names.py has the names it may use.
"""

import ast
import asyncio
import inspect
import json
import re
import textwrap
from pathlib import Path
from typing import NamedTuple

import huggingface_hub.constants
import prometheus_client
import pytest
from example_names import ExampleNames

import pdxfer

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
_FENCE = re.compile(r"^(?: *<!-- not run: ([^\n]+) -->\n+)? *```py\w*\n(.*?)^ *```", re.S | re.M)
_CONFIG = {"model_type": "llama", "dtype": "bfloat16", "num_hidden_layers": 2}
_CONFIG |= {"hidden_size": 64, "num_attention_heads": 4}


class Example(NamedTuple):
    page: Path
    line: int
    source: str
    why_not_run: str | None = None


def examples_of(page):
    text = page.read_text()
    for fence in _FENCE.finditer(text):
        yield Example(
            page, text.count("\n", 0, fence.start(2)), textwrap.dedent(fence[2]), fence[1]
        )


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs an example on a small machine: a temporary folder stands for a server's disks and for
    the model hub, the system picks each port, and each GiB is a MiB.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    servers, start_server = [], prometheus_client.start_http_server
    monkeypatch.setattr(
        prometheus_client,
        "start_http_server",
        lambda _port, addr: servers.append(start_server(0, addr)[0]),
    )

    def run(example):
        source = re.sub(r"(?<![\w.])/(mnt|models|run)/", rf"{tmp_path}/\1/", example.source)
        source = re.sub(r"127\.0\.0\.1:\d+", "127.0.0.1:0", source)
        source = re.sub(r"(?<=\d)GiB", "MiB", source)
        for name in re.findall(r'from_pretrained\(\s*"([^"]+)"', source):
            write_config(name, tmp_path / "hub")
        padded = "\n" * example.line + source  # so that a traceback has the page's line numbers
        code = compile(padded, example.page, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        with ExampleNames(source) as names:
            monkeypatch.setattr(pdxfer, "Decode", names.decode_with_a_request)
            if inspect.iscoroutine(running := eval(code, names)):
                asyncio.run(running)
            names.check_nothing_is_left()

    yield run
    for server in servers:
        server.shutdown()
        server.server_close()


def write_config(name, hub):
    """Puts a small model's config.json in a folder, or in the hub's cache under a hub name."""
    folder = Path(name)
    if not folder.is_absolute():
        cached, commit = hub / f"models--{name.replace('/', '--')}", "0" * 40
        (cached / "refs").mkdir(parents=True, exist_ok=True)
        (cached / "refs/main").write_text(commit)
        folder = cached / "snapshots" / commit
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(_CONFIG))


@pytest.mark.parametrize(
    "example",
    [example for page in PAGES for example in examples_of(page)],
    ids=lambda example: f"{example.page.name}:{example.line}",
)
def test_an_example_runs_and_leaks_nothing(run, example):
    if example.why_not_run:
        compile(example.source, example.page, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        pytest.skip(example.why_not_run)
    run(example)


def test_the_readmes_program_delivers_its_request(run, capsys):
    (program,) = (one for one in examples_of(PAGES[0]) if "import pdxfer\n" in one.source)
    run(program)
    assert capsys.readouterr().out == "r1 {'token': 42}\n"


@pytest.mark.parametrize(
    "source",
    [
        "pool.alloc(2)",
        "incoming = await decode.accept()\nawait incoming.done()",
        "import pdxfer\nmine = pdxfer.KVPool(pdxfer.KVSpec('m', 1, 1, 8), 4)\nmine.alloc(1)",
    ],
)
def test_a_leak_is_noticed(run, source):
    with pytest.raises(AssertionError, match="leaks"):
        run(Example(Path("planted.md"), 0, source))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), f"{path} does not exist"
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            slugs = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert anchor in slugs, f"{target.name} has no heading for #{anchor}"
