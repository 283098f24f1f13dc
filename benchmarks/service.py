"""Predictions over HTTP.

The example service, under each isolation, against LitServe with `max_batch_size=64` and
`batch_timeout=0.002` on the same model. wrk, from Debian's package, keeps 64 connections busy on
the same cores, for turns of 3 s. Meanwhile the service is sent 32 samples every 0.1 s, which it
learns, validates and saves. LitServe does not train.
"""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
from common import report

SERVICE = Path(__file__).parent.parent / "examples" / "service"
SECONDS, ROUNDS, PIXELS = 3, 5, [1.0] * 64
SCRIPT = f"""
wrk.method, wrk.body = "POST", '{json.dumps({"pixels": PIXELS})}'
wrk.headers["Content-Type"] = "application/json"
function done(summary, latency)
  print("figures", summary.requests / summary.duration * 1e6, latency:percentile(99) / 1e3)
end
"""
LITSERVE = f"""
import sys
sys.modules["mcp"] = None  # LitServe crashes if this is installed and fastmcp is not.
import litserve, torch
sys.path.insert(0, {str(SERVICE)!r})
from app import RECIPE

class Digits(litserve.LitAPI):
    def setup(self, device):
        self.model = RECIPE.model().eval()
    def decode_request(self, request):
        return request["pixels"]
    def batch(self, inputs):
        return torch.tensor(inputs) / 16
    def predict(self, pixels):
        with torch.no_grad():
            return self.model(pixels).softmax(1).tolist()
    def encode_response(self, chances):
        return dict(label=chances.index(max(chances)), chances=chances)

if __name__ == "__main__":
    server = litserve.LitServer(Digits(max_batch_size=64, batch_timeout=0.002), accelerator="cpu")
    server.run("127.0.0.1", int(sys.argv[-1]), log_level="critical", generate_client_file=False)
"""


def post(url, body):
    request = Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    build_opener(ProxyHandler({})).open(request, timeout=30).close()


@contextmanager
def server(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command, url = [sys.executable, *arguments, "--port", str(port)], f"http://127.0.0.1:{port}"
    with subprocess.Popen(command, stdout=sys.stderr, process_group=0) as process:
        try:
            while process.poll() is None:
                with suppress(OSError):
                    post(f"{url}/predict", {"pixels": PIXELS})
                    break
                time.sleep(0.2)
            yield url
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def load(url, script, trains):
    """Answers a second, and the 99th percentile of their waits in ms."""
    command = ["wrk", "-t1", "-c64", f"-d{SECONDS}", "-s", script, f"{url}/predict"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as wrk:
        while trains and wrk.poll() is None:
            post(f"{url}/samples", {"samples": [{"pixels": PIXELS, "label": 3}] * 32})
            time.sleep(0.1)
        said = wrk.stdout.read()
    assert "Non-2xx" not in said and "Socket errors" not in said, said
    return [float(each) for each in re.search(r"figures(.*)", said)[1].split()]


if __name__ == "__main__":
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (script := folder / "post.lua").write_text(SCRIPT)
        (folder / "peer.py").write_text(LITSERVE)
        urls = {"LitServe": stack.enter_context(server(folder / "peer.py"))}
        for name in ("thread", "process"):
            options = ["--isolation", name, "--checkpoints", folder / name]
            urls[name] = stack.enter_context(server(SERVICE, *options))
        rounds = [
            [load(url, script, name != "LitServe") for name, url in urls.items()]
            for _ in range(ROUNDS + 1)
        ]
    (rate, wait), *ours = np.array(rounds[1:]).transpose(1, 2, 0)
    report("LitServe's predictions a second", rate, form="{:,.0f}")
    report("Its wait at the 99th percentile, in ms", wait, form="{:.0f}")
    for name, (own_rate, own_wait) in zip(("thread", "process"), ours, strict=True):
        report(
            f"Against its rate: the service with `--isolation {name}`", own_rate / rate, at_least=1
        )
        report("Against its wait: the same", own_wait / wait, at_most=1)
