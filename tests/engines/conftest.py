import functools
import os

import pytest

os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    from rig import write_model  # SGLang's tests share this file, and do without vLLM.

    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(params=["sync", "async"])
def engine(model, request):
    """Makes engines, and checks at the end that none has lost a block."""
    from rig import Engine, run

    made = []

    def make(role, model=model, **options):
        made.append(Engine(model, f"kv_{role}", overlap=request.param == "async", **options))
        return made[-1]

    make.kill = lambda one: (made.remove(one), one.close())
    yield make
    try:
        run(*made)
        assert [one.held_blocks for one in made] == [0] * len(made)
    finally:
        for one in made:
            one.close()


@pytest.fixture
def cached(engine, tmp_path):
    return functools.partial(engine, cache={"host_bytes": "4MiB", "storage": str(tmp_path)})
