"""One process trains and saves, and two web workers serve its newest checkpoint.

They share nothing but the folder, which may be a URL, so each could be on a machine of its own.
A trainer that dies is started again, and the workers answer all the while.
"""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

HERE = Path(__file__).parent


def main(folder: str, port: int) -> int:
    options = ["--app-dir", HERE, "--workers", "2", "--port", str(port), "--no-access-log"]
    command = [sys.executable, "-m", "uvicorn", "web:app", *options]
    children = [web := subprocess.Popen(command, env=os.environ | {"CHECKPOINTS": folder})]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        while web.poll() is None:
            if len(children) == 1 or children[1].poll() is not None:
                children[1:] = [subprocess.Popen([sys.executable, HERE / "train.py", folder])]
                print(f"the trainer is process {children[1].pid}", flush=True)
            with suppress(subprocess.TimeoutExpired):
                web.wait(1)
        return web.returncode
    except KeyboardInterrupt:
        return 0
    finally:
        for child in children:
            child.terminate()
        for child in children:
            child.wait()


if __name__ == "__main__":
    if not all(map(importlib.util.find_spec, ["fastapi", "sklearn", "uvicorn"])):
        sys.exit('A package is missing. In the clone, run: pip install ".[examples]"')
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default="deploy-checkpoints")
    parser.add_argument("--port", type=int, default=8000)
    sys.exit(main(**vars(parser.parse_args())))
