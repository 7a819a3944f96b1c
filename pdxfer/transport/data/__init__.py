"""The data path: its channels over UCX and sockets, and the memory that they use.

Importing this package loads UCX, of which a process can have only one. Nothing else in pdxfer does.
"""

from pdxfer.transport.data import loader

# The compiled module _ucx links against the library, so the library must be loaded first.
loader.load()
