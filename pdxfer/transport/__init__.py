"""How things move: messages, the ZeroMQ channel, the state tables, UCX and its lanes."""

from pdxfer.transport import library

# Before any module here imports _ucx, which links against it.
library.load()
