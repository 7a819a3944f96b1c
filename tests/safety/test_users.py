"""Two users in one pod: one network and one IPC namespace."""

import os

import pytest

import pdxfer
from safety.cluster import SMALL
from safety.ranks import DecodeRank, PrefillRank

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")


class OfAnotherUser:
    async def become(self, user, group):
        # The new user may be unable to read Python's and UCX's files, so they are loaded first.
        pools = (pdxfer.KVPool(self.pool.spec, 1) for _ in range(2))
        async with (
            pdxfer.Prefill(next(pools), lane="put") as prefill,
            pdxfer.Decode(next(pools)) as decode,
        ):
            await prefill.connect(decode.address)
        os.setgroups([])
        os.setgid(group)
        os.setuid(user)


class Sender(OfAnotherUser, PrefillRank):
    pass


class Receiver(OfAnotherUser, DecodeRank):
    pass


@pytest.mark.parametrize(
    ("prefill_ids", "decode_ids", "lane", "falls_back"),
    [
        ((1001, 1001), (1002, 1002), "mapped", False),
        ((1001, 1001), (1002, 1002), "put", True),
        ((0, 0), (1002, 1002), "packed", False),
        ((1001, 1001), (1002, 1001), "put", False),
    ],
)
def test_two_users_transfer(plain_cluster, prefill_ids, decode_ids, lane, falls_back):
    prefill, decode = plain_cluster.spawn(Sender), plain_cluster.spawn(Receiver)
    prefill.become(*prefill_ids)
    decode.become(*decode_ids)
    prefill.start_role(lane="auto" if lane == "mapped" else lane)
    address = decode.start_role("127.0.0.1:0")
    decode.expect("r", SMALL)
    assert prefill.send("r", SMALL, address) == {lane}
    decode.receive("r")
    for rank, (user, group) in ((prefill, decode_ids), (decode, prefill_ids)):
        said = f"runs as user {user} and group {group}, so UCX cannot share its memory"
        assert any(said in line for line in rank.logs()) == falls_back
