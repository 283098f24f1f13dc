"""The handshake by which a worker gets a connection, and checks on what a peer sends.

The handshake goes through the server's TCPStore. The worker reads the server's greeting, which
holds a challenge. It queues a request with a random name and an HMAC that proves it has the token,
and the server stores its answer under that name. The token itself is never put in the store.
"""

import hmac
import json
import math
import os
import re
from typing import Any

PROTOCOL = 1
GREETING_KEY, REQUESTS_KEY = "asynctrain/greeting", "asynctrain/knocks"
TOKEN_VARIABLE = "ASYNCTRAIN_TOKEN"
SETUP_SECONDS = 10.0
_MAX_ERROR_LENGTH = 900


def find_token(token: str | None) -> str | None:
    """Return `token`, or else the one in the environment, or else None."""
    if not isinstance(token, str | None):
        raise TypeError(f"token must be a string; got a {type(token).__name__}")
    return token or os.environ.get(TOKEN_VARIABLE) or None


def sign(token: str | None, challenge: str, name: str) -> str:
    """Return the HMAC by which the worker `name` proves that it has `token`."""
    key = (token or "").encode(errors="surrogateescape")
    return hmac.new(key, f"{challenge}/{name}".encode(), "sha256").hexdigest()


def check_protocol(fields: dict[str, Any], them: str, us: str) -> None:
    """Raise ValueError unless the peer's protocol version is ours."""
    if (theirs := fields.get("protocol")) != PROTOCOL:
        raise ValueError(
            f"the {them} speaks protocol version {theirs!r:.20}, and the {us} {PROTOCOL}; install "
            "the same asynctrain on both"
        )


def read_greeting(raw: bytes) -> dict[str, Any]:
    """Parse and validate a server's greeting."""
    greeting = parse(raw)
    check_protocol(greeting, "server", "worker")
    get_nonce(greeting, "challenge")
    ranges = {"timeout": (0.001, 1e8), "max_bytes": (1, math.inf), "staleness": (0, math.inf)}
    for name, (least, most) in ranges.items():
        has_no_bound = name == "staleness" and greeting.get(name, -1) is None
        if not (has_no_bound or least <= get_field(greeting, name, int | float) <= most):
            raise ValueError(f"a message has no valid {name!r}")
    return greeting


def get_nonce(fields: dict[str, Any], name: str) -> str:
    """Return a peer's field, which must look like the result of `secrets.token_hex(16)`."""
    if not re.fullmatch("[0-9a-f]{32}", text := get_field(fields, name, str)):
        raise ValueError(f"a message has no valid {name!r}")
    return str(text)


def sanitize(error: object) -> str:
    """Shorten an error and escape its control characters, since it may quote a peer."""
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(error)[:_MAX_ERROR_LENGTH])
    return text[:_MAX_ERROR_LENGTH]


def parse(raw: bytes) -> dict[str, Any]:
    """Parse a peer's JSON object, or raise ValueError."""
    try:
        fields = json.loads(raw)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise ValueError("a message is not a JSON object")
    return fields


def get_field(fields: dict[str, Any], name: str, kind: Any) -> Any:
    """Return a peer's field, or raise ValueError if it is not of the type `kind`."""
    if not isinstance(value := fields.get(name), kind):
        raise ValueError(f"a message has no valid {name!r}")
    return value
