"""A worker that learns the digits with a server elsewhere. Start any number, at any time.

asynctrain serve --port 7000 --staleness 2
python examples/digits_worker.py 127.0.0.1:7000
"""

import argparse
import asyncio

from digits import RECIPE, load

from asynctrain import Orchestrator
from asynctrain_plugins import ParameterServerHook, Progress, Quantize, RemoteServer

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "server", type=RemoteServer, help="host:port; ASYNCTRAIN_TOKEN is its token"
    )
    sync = ParameterServerHook(parser.parse_args().server, every=10, compression=Quantize(8))
    result = asyncio.run(Orchestrator(RECIPE, plugins=[sync, Progress()]).fit(*load(), epochs=20))
    print(f"held-out accuracy: {result.metrics['accuracy']:.4f}")
