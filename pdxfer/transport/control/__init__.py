"""The control path: messages over ZeroMQ, and the thread that reads them."""
