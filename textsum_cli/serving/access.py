"""Checks of a request's API key, Host header and Origin header."""

import hmac
import re
from collections.abc import Sequence
from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.types import Scope

from textsum_cli.errors import UserError

MAX_KEY_FILE_SIZE = 2**20
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
_PORT_SUFFIX = re.compile(r"^\[(.*)\](?::\d*)?$|^([^:]*):\d*$")


def read_api_keys(path: Path) -> list[bytes]:
    """Return the keys in `path`, one per line. Blank lines and # comments are skipped."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_KEY_FILE_SIZE + 1)
    except OSError as error:
        raise UserError(f"Cannot read --api-key-file {path}: {error.strerror}.") from None
    lines = map(bytes.strip, content.removeprefix(b"\xef\xbb\xbf").splitlines())
    keys = [line for line in lines if line and not line.startswith(b"#")]
    is_valid = len(content) <= MAX_KEY_FILE_SIZE and all(re.fullmatch(b"[!-~]+", k) for k in keys)
    if not keys or not is_valid:
        raise UserError(
            f"--api-key-file {path} must have one key per line, in ASCII without spaces, and at "
            f"most {MAX_KEY_FILE_SIZE:,} bytes. `openssl rand -hex 32` generates a key."
        )
    return keys


def _parse_host_name(authority: str) -> str:
    """Return `authority` in lowercase, without its port and the brackets of an IPv6 address."""
    match = _PORT_SUFFIX.match(authority)
    return (match[1] or match[2] or "" if match else authority).lower()


class AccessPolicy:
    """Without `api_keys`, no key is required. With `allowed_hosts` None, any Host is accepted."""

    def __init__(self, api_keys: Sequence[bytes], allowed_hosts: Sequence[str] | None) -> None:
        self.api_keys, self._checks_host = api_keys, allowed_hosts is not None
        self._host_names = {*_LOOPBACK_NAMES, *map(_parse_host_name, allowed_hosts or ())}

    def check_request(self, scope: Scope) -> None:
        """Raise HTTPException unless the request may proceed."""
        headers = dict(scope["headers"])
        host_name = _parse_host_name(headers.get(b"host", b"").decode("latin-1"))
        # With DNS rebinding, a web page reaches a loopback address under its own domain name.
        # A load balancer's health check names the server by its IP address.
        if self._checks_host and host_name not in (*self._host_names, scope["server"][0]):
            raise HTTPException(
                400, "The Host header is not allowed. Start the server with --allowed-host."
            )
        if not self.api_keys:
            # Any web page can make a browser send a POST without a preflight request.
            origin = headers.get(b"origin", b"//localhost").decode("latin-1").partition("//")[2]
            if _parse_host_name(origin) not in self._host_names:
                raise HTTPException(
                    403, "The Origin header is not allowed. Start the server with --allowed-host."
                )
        elif scope["path"] != "/health":
            scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
            matches = [hmac.compare_digest(key.strip(), api_key) for api_key in self.api_keys]
            if scheme.lower() != b"bearer" or not any(matches):
                raise HTTPException(401, "Send a valid API key as 'Authorization: Bearer KEY'.")
