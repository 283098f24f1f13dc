"""Learn digits from samples sent over HTTP, and serve predictions from the same model."""

import argparse
import gc
from pathlib import Path

try:
    import uvicorn
    from app import MAX_SAMPLES, make_app
except ImportError as error:
    raise SystemExit(f'{error}. In the clone, run: pip install ".[examples]"') from None


LOOPBACK = ["127.0.0.1", "localhost", "::1"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python examples/service", description=__doc__)
    parser.add_argument("--host", default=LOOPBACK[0], help="mind that it has no login")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--checkpoints", type=Path, default=Path("service-checkpoints"))
    parser.add_argument("--isolation", choices=["thread", "process"], default="thread")
    parser.add_argument("--capacity", type=int, default=4096, help="samples that may be waiting")
    parser.add_argument("--keep", type=int, default=10, help="versions to keep for rolling back")
    options = parser.parse_args()
    if options.keep < 2:
        parser.error("--keep must be at least 2, for the best version and the newest")
    if options.capacity < MAX_SAMPLES:
        parser.error(f"--capacity must be at least {MAX_SAMPLES}, the most that one request holds")
    app = make_app(
        options.checkpoints,
        isolation=options.isolation,
        capacity=options.capacity,
        keep=options.keep,
        hosts=LOOPBACK if options.host in LOOPBACK else None,
    )
    gc.freeze()  # Or each full collection stalls every request while it walks torch's objects.
    uvicorn.run(app, host=options.host, port=options.port, access_log=False)
