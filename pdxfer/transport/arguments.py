"""Checks the arguments that both roles take."""

from collections.abc import Collection, Iterable, Mapping

from pdxfer.cache.planner import BlockTables, Ids, as_ids
from pdxfer.errors import InvalidArgument, InvalidBlocks
from pdxfer.transport.messages import MAX_NAME

Addresses = str | Iterable[str]


def check_request_id(request_id: object) -> str:
    if isinstance(request_id, str) and 0 < len(request_id) <= MAX_NAME:
        try:
            request_id.encode()
            return request_id
        except UnicodeError:
            pass
    raise InvalidArgument(
        f"The request id is {request_id!r:.80}, and must be text of 1 to {MAX_NAME} characters."
    )


def address_list(name: str, addresses: Addresses) -> list[str]:
    listed = [addresses] if isinstance(addresses, str) else addresses
    if not isinstance(listed, Iterable) or not (listed := list(listed)):
        raise InvalidArgument(f"{name} is {addresses!r}, and must be one address or more.")
    return listed


def ids_by_table(block_ids: BlockTables, tables: Collection[str]) -> dict[str, Ids]:
    """The ids of each of `tables`. A mapping may also have those of other pipeline stages."""
    if not isinstance(block_ids, Mapping):
        return dict.fromkeys(tables, as_ids(block_ids))
    if not set(tables) <= set(block_ids):
        raise InvalidBlocks(
            f"The block ids are for the tables {list(block_ids)}, and this rank has {list(tables)}."
        )
    return {table: as_ids(block_ids[table]) for table in tables}
