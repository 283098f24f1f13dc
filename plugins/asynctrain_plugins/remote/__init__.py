"""Running a parameter server and its workers in separate processes, over one port.

`service` listens, and `client` dials. The `handshake` gives each of them a `connection`, and on the
server a `handler` passes what comes over it to the server's state.
"""
