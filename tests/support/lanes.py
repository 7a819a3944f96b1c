"""The role options that force each lane, on one host and over the network."""

import os

OVER_RDMA = bool(os.getenv("PDXFER_TEST_RDMA"))  # set by `make rdma-check`


def _over(transport):
    return {
        f"{transport}-{lane}": {"transport": transport, "lane": lane} for lane in ("put", "packed")
    }


_ONE_HOST = {lane: {"lane": lane} for lane in ("mapped", "put", "packed")}
LANES = _over("rdma") if OVER_RDMA else _ONE_HOST | _over("tcp")
