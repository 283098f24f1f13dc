"""How a worker gets a line, by way of the server's store. Nothing secret is put there.

It reads the greeting, queues a knock under a fresh name, and finds the answer under that name.
"""

import hmac
import json
import os
from typing import Any

PROTOCOL = 1
GREETING, KNOCKS = "asynctrain/greeting", "asynctrain/knocks"
TOKEN_VARIABLE = "ASYNCTRAIN_TOKEN"
SECONDS = 10.0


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
