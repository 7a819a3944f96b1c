"""What a hello may describe beyond the first release, and the refusal of a peer that lacks it.

The first release ignores fields that it does not know, so it would take a state for tokens, or a
context-parallel rank for one that holds every token.
"""

from collections.abc import Iterator, Sequence

from pdxfer.errors import Unsupported
from pdxfer.transport.wire.messages import Hello
from pdxfer.transport.wire.routes import Rank

FEATURES = (
    "state tables",
    "compressed tables",
    "chunked windows",
    "block sizes by table",
    "opaque tables",
    "tables by tensor",
    "many tables",
    "groups of heads",
    "layers without a cache",
    "shared layers",
    "more dtypes",
    "decode context parallelism",
    "large slots",
    "mapping probes",
    "xxh3 checksums",
    "sockets",
)
"""These names are on the wire, so none may change. No cache needs those from "large slots" on,
which are used only with a peer that knows them."""

_FIRST_DTYPES = {"bfloat16", "float16", "float32", "float8_e4m3fn", "float8_e5m2", "uint8", "int8"}
_FIRST_MOST_TABLES = 32


def features_of(rank: Rank) -> list[str]:
    """Those that a peer must know in order to read this rank's hello rightly."""
    return sorted(set(_uses(rank)), key=FEATURES.index)


def check_peer_knows(needs: Sequence[str], hello: Hello, peer_name: str) -> None:
    """Refuses a peer that lacks a feature which this side `needs`, or the reverse."""
    if unknown := [feature for feature in needs if feature not in hello.knows]:
        raise Unsupported(
            f"{peer_name} runs a release of pdxfer that knows no {' or '.join(unknown)}, which "
            f"the other side's cache has. Upgrade that {hello.role}."
        )
    if unknown := [feature for feature in hello.needs if feature not in FEATURES]:
        raise Unsupported(
            f"The cache of {peer_name} has {' and '.join(unknown)}, which the other side's release "
            "of pdxfer does not know. Upgrade that side."
        )


def _uses(rank: Rank) -> Iterator[str]:
    spec = rank.spec
    # Prefill addresses decode's blocks, whereas decode never looks at how prefill's are cut.
    is_addressed = rank.role == "decode"
    for table in map(spec.table, spec.tables):
        if table.kind in ("state", "compressed"):
            yield f"{table.kind} tables"
            continue
        if table.chunked:
            yield "chunked windows"
        if is_addressed and table.block_size != spec.block_size:
            yield "block sizes by table"
        # The reverse does no harm: such a peer moves whole blocks of what could have been cut.
        if table.opaque and not spec.opaque:
            yield "opaque tables"
    if len(spec.tables) > _FIRST_MOST_TABLES:
        yield "many tables"
    dtypes = {spec.dtype}
    for layer in map(spec.layer, range(spec.total_layers)):
        if not layer.tensors:
            yield "layers without a cache" if layer.shares is None else "shared layers"
        for tensor in layer.tensors:
            dtypes.add(tensor.dtype)
            if is_addressed and tensor.table not in ("", layer.table):
                yield "tables by tensor"
            if tensor._head_groups != (tensor.heads or 1):
                yield "groups of heads"
    if not dtypes <= _FIRST_DTYPES:
        yield "more dtypes"
    if rank.shard.dcp_size > 1:
        yield "decode context parallelism"
