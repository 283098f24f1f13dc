"""How a worker gets a line, by way of the server's store. Nothing secret is put there.

It reads the greeting, queues a knock under a fresh name, and finds the answer under that name.
"""

import hmac
import json
import math
import os
import re
from typing import Any

PROTOCOL = 1
GREETING, KNOCKS = "asynctrain/greeting", "asynctrain/knocks"
TOKEN_VARIABLE = "ASYNCTRAIN_TOKEN"
SECONDS = 10.0
_LONGEST = 900


def find_token(token: str | None) -> str | None:
    if not isinstance(token, str | None):
        raise TypeError(f"token must be a string; got a {type(token).__name__}")
    return token or os.environ.get(TOKEN_VARIABLE) or None


def prove(token: str | None, challenge: str, name: str) -> str:
    key = (token or "").encode(errors="surrogateescape")
    return hmac.new(key, f"{challenge}/{name}".encode(), "sha256").hexdigest()


def check_protocol(fields: dict[str, Any], them: str, us: str) -> None:
    if (theirs := fields.get("protocol")) != PROTOCOL:
        raise ValueError(
            f"the {them} speaks protocol version {theirs!r:.20}, and the {us} {PROTOCOL}; install "
            "the same asynctrain on both"
        )


def read_greeting(raw: bytes) -> dict[str, Any]:
    greeting = parse(raw)
    check_protocol(greeting, "server", "worker")
    take_name(greeting, "challenge")
    ranges = {"timeout": (0.001, 1e8), "max_bytes": (1, math.inf), "staleness": (0, math.inf)}
    for name, (least, most) in ranges.items():
        has_no_bound = name == "staleness" and greeting.get(name, -1) is None
        if not (has_no_bound or least <= take(greeting, name, int | float) <= most):
            raise ValueError(f"a message has no valid {name!r}")
    return greeting


def take_name(fields: dict[str, Any], name: str) -> str:
    """A field that `secrets.token_hex(16)` made."""
    if not re.fullmatch("[0-9a-f]{32}", text := take(fields, name, str)):
        raise ValueError(f"a message has no valid {name!r}")
    return str(text)


def explain(error: object) -> str:
    """An error that may quote a peer, fit for a log: short, and unable to steer a terminal."""
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(error)[:_LONGEST])
    return text[:_LONGEST]


def parse(raw: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(raw)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise ValueError("a message is not a JSON object")
    return fields


def take(fields: dict[str, Any], name: str, kind: Any) -> Any:
    """A peer's field, which has to be of that type."""
    if not isinstance(value := fields.get(name), kind):
        raise ValueError(f"a message has no valid {name!r}")
    return value
