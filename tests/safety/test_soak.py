"""A short run of `make soak`."""

import pytest

from safety.soak import grown, soak

pytestmark = pytest.mark.slow


def test_a_short_soak():
    tally, _ = soak(requests=2000, rounds=1, seed=0)
    ends = ("complete", "aborted", "lost with its peer")
    assert sum(tally[f"prefill: {end}"] for end in ends) == 2000
    assert tally["prefill: complete"] > 1000
    assert tally["prefill: aborted"] > 50


def test_growth_is_noticed():
    usages = [{"decode": (number << 20, 9, 40 + number // 10)} for number in range(20)]
    assert grown(usages) == ["decode's fds"]
    assert grown([{"decode": (number << 21, 9, 40)} for number in range(20)]) == ["decode's memory"]
