"""How a connection begins: TLS, the WebSocket's upgrade, and each end's proof of the token.

A proof is an HMAC, under the token, of the end's role, the server's certificate and a random number
from each end. So it is of no use on another connection, or to a relay that has its own certificate.
"""

import hashlib
import hmac
import ipaddress
import os
import secrets
import socket
import ssl
import tempfile
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, cast

from websockets.client import ClientProtocol
from websockets.server import ServerProtocol
from websockets.uri import parse_uri

from asynctrain import StateError

from ..parameter_server.messages import Payload
from .connection import FRAME, Connection, get_field, sanitize

PROTOCOL = 2
TOKEN_VARIABLE = "ASYNCTRAIN_TOKEN"
GREETING_SECONDS = 10.0
REFUSALS: dict[str, type[Exception]] = {"token": PermissionError, "state": StateError}
_TLS_RECORD = b"\x16"
_WRONG_TOKEN = (
    "the token is wrong or missing, or something on the way has put in its own certificate; give "
    f"both ends the same, as token= or in {TOKEN_VARIABLE}"
)


def find_token(token: str | None) -> str | None:
    """Return `token`, or else the one in the environment, or else None."""
    if not isinstance(token, str | None):
        raise TypeError(f"token must be a string; got a {type(token).__name__}")
    return token or os.environ.get(TOKEN_VARIABLE) or None


def check_context(context: ssl.SSLContext | None) -> ssl.SSLContext | None:
    if not isinstance(context, ssl.SSLContext | None):
        raise TypeError(f"ssl must be an ssl.SSLContext; got a {type(context).__name__}")
    return context


def check_strength(token: str | None, ip: str) -> None:
    """Whoever poses as the server gets one proof, and can then try tokens as fast as they like."""
    is_weak = token is None or len(token) < 20 or len(set(token)) < 8
    if is_weak and not ipaddress.ip_address(ip).is_loopback:
        raise ValueError(
            f"{ip} is beyond loopback, so it needs a token. Set {TOKEN_VARIABLE}, or pass one, at "
            "both ends. It has to be random and have 20 characters or more, as from: python -c "
            '"import secrets; print(secrets.token_urlsafe())"'
        )


def call(
    connection: Connection, request: dict[str, Any] | None, payload: Payload | None = None
) -> tuple[dict[str, Any], Payload]:
    """For a worker: send any request, and return the reply or raise the server's refusal."""
    if request is not None:
        connection.send(request, payload)
    fields, reply = connection.receive()
    if "error" in fields:
        raise REFUSALS.get(str(fields.get("kind")), ValueError)(sanitize(fields["error"]))
    return fields, reply


def dial(host: str, port: int, seconds: float) -> Connection:
    try:
        sock = socket.create_connection((host, port), min(seconds, 3.0))
    except OSError as error:
        raise ConnectionError(str(error)) from None
    protocol = ClientProtocol(parse_uri("ws://asynctrain/"), max_size=FRAME)
    return Connection(sock, protocol, min(seconds, GREETING_SECONDS))


def greet(
    connection: Connection, host: str, token: str | None, context: ssl.SSLContext | None
) -> dict[str, Any]:
    """The worker's half. It returns the server's settings."""
    with connection.waiting():
        ip = connection.sock.getpeername()[0]
    check_strength(token, ip)
    certificate = b""
    if context is not None or token is not None:
        try:
            certificate = _start_tls(connection, context or _trusting_context(), host)
        except ConnectionError as error:
            if isinstance(cause := error.__cause__, ssl.SSLCertVerificationError):
                raise PermissionError(f"its certificate is not trusted: {cause}") from None
            if getattr(cause, "reason", None) in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
                raise PermissionError(f"it does not use TLS, so {_WRONG_TOKEN}") from None
            raise
    protocol = cast(ClientProtocol, connection.protocol)
    protocol.send_request(protocol.connect())
    connection.flush()
    connection.next_event()
    if protocol.handshake_exc is not None:
        raise ConnectionError("what listens there is not a parameter server")
    challenge, _ = call(connection, None)
    _check_protocol(challenge, "server", "worker")
    terms = (certificate, get_field(challenge, "nonce", str), nonce := secrets.token_hex(16))
    own = {"protocol": PROTOCOL, "nonce": nonce, "proof": _prove(token, "worker", *terms)}
    settings, _ = call(connection, own)
    _check_proof(settings, _prove(token, "server", *terms))
    get_field(settings, "staleness", int | None)
    timeout = max(get_field(settings, "timeout", int | float), 0.001)
    connection.open(min(timeout, 1e8), get_field(settings, "max_bytes", int))
    return settings


class Gatekeeper:
    """The server's half. With a token and no context, it makes a certificate for this start."""

    def __init__(
        self, token: str | None, context: ssl.SSLContext | None, settings: dict[str, Any]
    ) -> None:
        self._token, self._settings = token, settings
        self._context = context or (None if token is None else _self_signed_context())
        self._certificate = b"" if self._context is None else _certificate_of(self._context)

    def connection(self, sock: socket.socket) -> Connection:
        protocol = ServerProtocol(origins=[None], max_size=FRAME)  # A web page has an origin.
        return Connection(sock, protocol, min(self._settings["timeout"], GREETING_SECONDS))

    def admit(self, connection: Connection) -> None:
        with connection.waiting():
            is_tls = connection.sock.recv(1, socket.MSG_PEEK) == _TLS_RECORD
            if is_tls and self._context is None:
                connection.sock.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        if is_tls:
            if self._context is None:
                raise PermissionError("a worker has a token, and this server has none")
            _start_tls(connection, self._context, None)
        protocol = cast(ServerProtocol, connection.protocol)
        protocol.send_response(protocol.accept(connection.next_event()))
        connection.flush()
        if protocol.handshake_exc is not None:
            raise ValueError(f"the peer is no worker: {protocol.handshake_exc}")
        if self._context is not None and not is_tls:
            raise PermissionError(_WRONG_TOKEN)
        connection.send({"protocol": PROTOCOL, "nonce": (nonce := secrets.token_hex(16))})
        answer, _ = connection.receive()
        _check_protocol(answer, "worker", "server")
        terms = (self._certificate, nonce, get_field(answer, "nonce", str))
        _check_proof(answer, _prove(self._token, "worker", *terms))
        connection.send(self._settings | {"proof": _prove(self._token, "server", *terms)})
        connection.open(self._settings["timeout"], self._settings["max_bytes"])


def _prove(token: str | None, role: str, certificate: bytes, *nonces: str) -> str:
    terms = [f"asynctrain {role}".encode(), certificate, *(ascii(n).encode() for n in nonces)]
    message = b"".join(hashlib.sha256(each).digest() for each in terms)
    return hmac.digest((token or "").encode(errors="surrogateescape"), message, "sha256").hex()


def _check_proof(fields: dict[str, Any], expected: str) -> None:
    given = get_field(fields, "proof", str).encode(errors="replace")
    if not hmac.compare_digest(given, expected.encode()):
        raise PermissionError(_WRONG_TOKEN)


def _check_protocol(fields: dict[str, Any], them: str, us: str) -> None:
    if (theirs := fields.get("protocol")) != PROTOCOL:
        raise ValueError(
            f"the {them} speaks protocol version {theirs!r:.20}, and the {us} {PROTOCOL}; install "
            "the same asynctrain on both"
        )


def _start_tls(connection: Connection, context: ssl.SSLContext, host: str | None) -> bytes:
    """As the server if there is no `host`. It returns the peer's certificate."""
    with connection.waiting():
        connection.sock = secure = context.wrap_socket(
            connection.sock, host is None, do_handshake_on_connect=False, server_hostname=host
        )
        secure.do_handshake()
        return secure.getpeercert(binary_form=True) or b""


def _trusting_context() -> ssl.SSLContext:
    """It takes any certificate, since the server's proof is what vouches for that."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    return context


def _self_signed_context() -> ssl.SSLContext:
    # Here, since few programs serve, and this import is slow.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives import serialization as pem
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name, password = x509.Name.from_rfc4514_string("CN=asynctrain"), secrets.token_hex(16).encode()
    period = (now, now + timedelta(days=3650))
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), *period
    )
    text = builder.sign(key, hashes.SHA256()).public_bytes(pem.Encoding.PEM)
    locked = pem.BestAvailableEncryption(password)
    text += key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, locked)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    with tempfile.TemporaryDirectory() as folder:  # ssl reads a key only from a file.
        (file := Path(folder, "server.pem")).write_bytes(text)
        context.load_cert_chain(file, password=password)
    return context


def _certificate_of(context: ssl.SSLContext) -> bytes:
    """A context does not tell which it has, so this shakes hands with it in memory."""
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = _trusting_context().wrap_bio(back, there)
    try:
        for end in (client, context.wrap_bio(there, back, server_side=True), client):
            with suppress(ssl.SSLWantReadError):
                end.do_handshake()
        return client.getpeercert(binary_form=True) or b""
    except (ssl.SSLError, ValueError) as error:
        raise ValueError(
            f"ssl= must be a server's context that has a certificate and allows TLS 1.3: {error}"
        ) from None
