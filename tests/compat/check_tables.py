"""The release knows no tables. It is refused by name where it would misread one, and only there."""

import pytest

import pdxfer
from compat.check_transfers import transfer

HERE = "127.0.0.1:0"


def assert_refused_whoever_dials(released, current, role, feature, **arguments):
    theirs = released.start("Decode" if role == "Prefill" else "Prefill", listen=HERE)
    ours = current.start(role, listen=HERE, **arguments)
    for program, addresses in ((current, theirs), (released, ours)):
        with pytest.raises(pdxfer.Unsupported, match=f"knows no {feature}, .* Upgrade that"):
            program.connect(addresses)


@pytest.fixture
def both(programs):
    yield programs
    for program in programs:
        program.close()


@pytest.mark.parametrize("role", ["Prefill", "Decode"])
@pytest.mark.parametrize(
    "feature",
    [
        "state tables",
        "compressed tables",
        "chunked windows",
        "opaque tables",
        "layers without a cache",
        "shared layers",
    ],
)
def test_a_table_that_the_release_would_misread(both, role, feature):
    assert_refused_whoever_dials(*both, role, feature, spec=feature)


def test_a_decode_whose_blocks_the_release_would_address_wrongly(both):
    assert_refused_whoever_dials(
        *both, "Decode", "block sizes by table", spec="block sizes by table"
    )


def test_a_context_parallel_decode(both):
    assert_refused_whoever_dials(*both, "Decode", "decode context parallelism", dcp=2)


@pytest.mark.parametrize(
    ("ours", "theirs"), [("a window in its table", "windows"), ("plain rows", "opaque")]
)
def test_a_table_that_the_release_can_read(both, pair, lane, ours, theirs):
    specs = dict(zip(both, (theirs, ours), strict=True))
    prefill, decode = pair
    prefill.start("Prefill", specs[prefill], checksums=True, **lane)
    to = decode.start("Decode", specs[decode])
    assert transfer(prefill, decode, to=to) == {lane["lane"]}
