"""Flower's side of deployed.py. It runs in an environment of its own, since it pins packages."""

import json
import sys
import time
from pathlib import Path

import flwr
import numpy as np

role, address, folder, size, rounds = sys.argv[1:]
certificate, key = (Path(folder, name).read_bytes() for name in ("certificate.pem", "key.pem"))


class Client(flwr.client.NumPyClient):
    def fit(self, parameters, config):
        return [parameters[0] + np.float32(0.1)], 1, {}


if role == "server":
    marks = []
    strategy = flwr.server.strategy.FedAvg(
        fraction_evaluate=0,
        initial_parameters=flwr.common.ndarrays_to_parameters([np.zeros(int(size), "float32")]),
        on_fit_config_fn=lambda number: marks.append(time.perf_counter()) or {},
    )
    flwr.server.start_server(
        server_address=address,
        config=flwr.server.ServerConfig(int(rounds) + 2),
        strategy=strategy,
        certificates=(certificate, certificate, key),
    )
    print(json.dumps(np.diff(marks)[1:].tolist()))
else:
    client = Client().to_client()
    flwr.client.start_client(server_address=address, client=client, root_certificates=certificate)
