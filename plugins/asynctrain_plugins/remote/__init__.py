"""Running a parameter server and its workers in separate processes, over torch's gloo backend.

On the server, `service` listens and gives each worker a `handler`. On a worker, `client` uses a
`connector` to perform the `handshake`. Both ends then exchange messages over a `connection`.
"""
