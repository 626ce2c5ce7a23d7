"""The listening socket, and uvicorn's configuration."""

import ipaddress
import logging
import os
import signal
import socket
from types import FrameType
from typing import Any, NamedTuple

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from textsum_cli.errors import UserError

log = logging.getLogger(__name__)

MAX_HEADER_SIZE = 2**16
KEEP_ALIVE_SECONDS = 75  # above the usual 60 of a load balancer, which must close first


class Address(NamedTuple):
    family: socket.AddressFamily
    socket_address: tuple[Any, ...]

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.socket_address[0]).is_loopback


def resolve_address(host: str, port: int) -> Address:
    """Return the address of `host`. IPv4 is preferred, as most clients of localhost expect it."""
    try:
        entries = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except OSError, UnicodeError:
        raise UserError(
            f"Cannot resolve --host '{host}'. Use an address of this machine."
        ) from None
    family, _, _, _, socket_address = min(entries, key=lambda entry: entry[0] != socket.AF_INET)
    return Address(family, socket_address)


def _create_listen_error(socket_address: tuple[Any, ...], error: OSError) -> UserError:
    return UserError(
        f"Cannot listen on {socket_address[0]}, port {socket_address[1]}: {error.strerror}. "
        "Specify another --port or --host."
    )


def bind_socket(address: Address) -> socket.socket:
    """Return a bound socket. It refuses connections until `Server.run` listens on it."""
    # asyncio sets TCP_NODELAY only if the protocol is explicit.
    listener = socket.socket(address.family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        if os.name == "posix":  # on Windows, this option would allow two servers on one port
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address.socket_address)
    except OSError as error:
        listener.close()
        raise _create_listen_error(address.socket_address, error) from None
    return listener


class _HeaderLimitProtocol(HttpToolsProtocol):
    """Limits the size of a request's headers, which httptools would buffer without a bound."""

    _header_size: int | None = 0  # None while a body is being received

    def data_received(self, data: bytes | memoryview) -> None:
        is_in_headers, cycle = self._header_size is not None, self.cycle
        super().data_received(data)
        if is_in_headers and self.cycle is cycle:  # complete headers would start a new cycle
            self._header_size = (self._header_size or 0) + len(data)
            if self._header_size > MAX_HEADER_SIZE and not self.transport.is_closing():
                self.send_400_response(f"The headers exceed {MAX_HEADER_SIZE:,} bytes.")

    def on_headers_complete(self) -> None:
        self._header_size = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._header_size = 0
        super().on_message_complete()


class Server(uvicorn.Server):
    """On SIGTERM or SIGINT, `run` finishes the accepted requests and returns."""

    def __init__(self, app: ASGIApp, request_timeout: float) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                http=_HeaderLimitProtocol,
                ws="none",
                lifespan="off",
                log_config=None,
                log_level="error",
                access_log=False,  # a URL may contain a text
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=int(request_timeout) + 5,
            )
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        [listener] = sockets or []
        host, port = listener.getsockname()[:2]
        try:
            listener.listen()  # fails if another server took the port during the warm-up
        except OSError as error:
            raise _create_listen_error((host, port), error) from None
        await super().startup(sockets)
        log.info(f"Listening on http://{f'[{host}]' if ':' in host else host}:{port}")

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("Finishing the accepted requests. A further SIGINT (Ctrl+C) cancels them.")
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's handler would raise the signal again at the end, for a nonzero exit status.
        self.force_exit |= self.should_exit and sig == signal.SIGINT
        self.should_exit = True
