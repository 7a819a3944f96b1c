"""Makes the data connections of a link over TCP, and lets nobody but the peer have one.

The role that listens for the control connection sends an invitation over it, with a secret. The
role that dialled then dials the data port, and on each connection both prove that they know the
secret. After that the native engine has the sockets: see csrc/transfer/socket_channel.h.
"""
