"""`asynctrain perf`."""

import argparse
import asyncio
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial

from ..errors import WorkerError
from ..perf import Measurement, Settings
from ..perf.workload import CHOICES


def main(arguments: Sequence[str]) -> int:
    parser = _make_parser()
    options = vars(parser.parse_args(arguments))
    as_json = options.pop("json")
    say = partial(print, file=sys.stderr if as_json else sys.stdout, flush=True)
    try:
        measurement = Measurement(Settings(**options), say)
    except ValueError as error:
        parser.error(str(error))
    status = 0
    try:
        asyncio.run(measurement.run())
    except KeyboardInterrupt:
        status = 130
    except (MemoryError, WorkerError) as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        status = 1
    if (summary := measurement.summary()).iterations or status != 1:
        print(json.dumps(asdict(summary)) if as_json else f"\n{summary}")
    return status


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="asynctrain perf",
        description="Train a standard network on one made-up batch, and report the throughput. "
        "Ctrl-C ends the iteration, and prints the summary so far.",
    )

    def add(name: str, *flags: str, help: str = "") -> None:
        default = getattr(Settings, name)
        parser.add_argument(
            *flags,
            dest=name,
            type=int if isinstance(default, int) else str.lower,
            choices=CHOICES.get(name),
            metavar="N" if isinstance(default, int) else None,
            default=default,
            help=help + (f" ({default})" if default else ""),
        )

    add("batch_size", "-b", "--batchSize", help="records in an iteration, over all replicas")
    add("max_epoch", "-e", "--maxEpoch", help="epochs")
    add("type", "-t", "--type", help="of weights and inputs")
    add("model", "-m", "--model", help="the network")
    add("input_data", "-d", "--inputdata", help="uniform, or 0.01 everywhere")
    add("records", "--records", help="in an epoch, rounded up to whole batches")
    add("device", "--device", help="auto, cpu, or an accelerator such as cuda:1 or mps")
    add("replicas", "--replicas", help="in this process")
    add("sync", "--sync", help="gradient_averaging, parameter_averaging or parameter_server")
    switches = {
        "--baseline": "also time a plain loop on the same work, and give the ratio",
        "--tuned": "try channels-last, a fused optimizer and compilation, and keep what is faster",
        "--json": "print the summary as one object, and the rest on standard error",
    }
    for flag, meaning in switches.items():
        parser.add_argument(flag, action="store_true", help=meaning)
    return parser
