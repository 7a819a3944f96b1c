"""Checksums, from prefill's pool to decode's, across a change of shard and block size."""

import dataclasses

import pytest

from pdxfer import ChecksumMismatch, Shard
from pdxfer.cache.pool import memory_of
from safety.ranks import LAYERS, SPEC, DecodeRank

TOKENS = 100


class FaultyDecode(DecodeRank):
    def overlay(self, layer, victim, intruder):
        """As an engine does that passes one buffer for two tensors."""
        views = memory_of(self.pool).views[layer]
        views[intruder] = views[victim]


def start(cluster, checksums, overlay=None):
    spec = dataclasses.replace(SPEC, block_size=64)
    prefills = [cluster.prefill(shard=Shard(rank, 2), spec=spec) for rank in range(2)]
    decode = cluster.spawn(FaultyDecode)
    if overlay:
        decode.overlay(*overlay)
    address = decode.start_role(checksums=checksums, **cluster.options)
    decode.expect("r", TOKENS)
    for prefill in prefills:
        prefill.offer("r", TOKENS, address)
        prefill.leave("r", LAYERS)
    return prefills, decode


def test_right_bytes_pass(cluster):
    prefills, decode = start(cluster, checksums=True)
    decode.receive("r")
    assert [prefill.outcome("r") for prefill in prefills] == [{cluster.lane}] * 2


def test_both_sides_learn_the_layer_and_tensor_that_differ(cluster):
    prefills, decode = start(cluster, checksums=True, overlay=(2, "k_scale", "v_scale"))
    for waiting in (decode.begin("receive", "r"), *(one.begin("outcome", "r") for one in prefills)):
        with pytest.raises(ChecksumMismatch, match=r"layer 2's k_scale, heads (0 to 1|2 to 3)"):
            waiting()
    decode.audit()


def test_without_checksums_only_the_test_itself_sees_that_fault(plain_cluster):
    _, decode = start(plain_cluster, checksums=False, overlay=(2, "k_scale", "v_scale"))
    with pytest.raises(AssertionError, match=r"wrong bytes in .*\(2, 'k_scale'\)"):
        decode.done("r")
