"""How things move: messages, the ZeroMQ channel, the state tables, UCX and its lanes."""
