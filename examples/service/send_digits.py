"""Teach the service scikit-learn's digits, then test it on some that it has not seen."""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.error import HTTPError, URLError
from urllib.request import Request, urlopen

try:
    from sklearn.datasets import load_digits
except ImportError as error:
    raise SystemExit(f'{error}. In the clone, run: pip install ".[examples]"') from None


def post(url: str, body: object) -> dict:
    request = Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    while True:
        try:
            with urlopen(request, timeout=30) as response:
                return json.load(response)
        except HTTPError as error:
            if error.code != 429:
                raise SystemExit(f"{url} answered {error.code}: {error.read().decode()}") from None
            time.sleep(float(error.headers["Retry-After"]))
        except URLError as error:
            raise SystemExit(f"{url}: {error.reason}. Start it: python examples/service") from None


def wait_for_the_score(url: str) -> None:
    """What has been sent is served only once it has been learned, and has passed validation."""
    for _ in range(300):
        with urlopen(f"{url}/status", timeout=30) as response:
            status = json.load(response)
        judged = (status["refused"] or status["versions"][-1])["step"]
        if status["state"] != "running" or (not status["queued"] and judged >= status["step"]):
            return
        time.sleep(0.1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    images, labels = (array.tolist() for array in load_digits(return_X_y=True))
    samples = [{"pixels": x, "label": y} for x, y in zip(images, labels, strict=True)]
    # One ninth is for the test below, and the service validates on another.
    held_out = samples[::9]
    lessons = [each for index, each in enumerate(samples) if index % 9 not in (0, 4)]
    for _ in range(options.rounds):
        for start in range(0, len(lessons), 64):
            post(f"{options.url}/samples", {"samples": lessons[start : start + 64]})
    wait_for_the_score(options.url)
    questions = [{"pixels": each["pixels"]} for each in held_out]
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(partial(post, f"{options.url}/predict"), questions))
    right = sum(a["label"] == each["label"] for a, each in zip(answers, held_out, strict=True))
    print(f"{right} of {len(held_out)} right, at step {answers[-1]['step']}")
