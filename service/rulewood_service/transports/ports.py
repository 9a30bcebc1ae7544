"""Reserves the gRPC and HTTP ports, so that a port in use produces a clear error."""

import os
import socket
from typing import NamedTuple

from rulewood.errors import OptionError


class ServerPorts(NamedTuple):
    """The gRPC port number and the listening HTTP socket of a server."""

    host: str
    """A numeric IP address. Given a hostname, grpcio reports success if it binds any one of its addresses."""
    grpc_port: int
    http_listener: socket.socket
    grpc_reservation: socket.socket | None = None
    """If workers share the gRPC port, a socket that keeps other servers off it while no worker listens."""

    @classmethod
    def reserve(cls, host: str, grpc_port: int, http_port: int, *, is_shared: bool = False) -> "ServerPorts":
        """Bind `http_port`, and check that `grpc_port` is free. A port of 0 selects any free port.

        If `is_shared`, also hold `grpc_port` for workers until `close`.

        Raises:
            OptionError: If either port cannot be bound.
        """
        listener = create_listener(host, http_port)
        try:
            host = listener.getsockname()[0]
            with create_listener(host, grpc_port) as probe:  # grpcio does not report why a bind fails.
                return cls(host, probe.getsockname()[1], listener, _hold_port(probe) if is_shared else None)
        except OptionError:
            listener.close()
            raise

    def close(self) -> None:
        """Release both ports."""
        self.http_listener.close()
        if self.grpc_reservation:
            self.grpc_reservation.close()

    @property
    def is_shared(self) -> bool:
        """Whether other workers listen on the gRPC port too."""
        return self.grpc_reservation is not None

    @property
    def address(self) -> str:
        """The gRPC address, as `host:port`."""
        return format_address(self.host, self.grpc_port)

    @property
    def http_address(self) -> str:
        """Return the HTTP address as `host:port`."""
        return format_address(self.host, self.http_listener.getsockname()[1])


def _hold_port(listener: socket.socket) -> socket.socket:
    """Return a socket that is bound to the address of `listener`, and does not listen.

    It conflicts with `create_listener`, but not with a worker's socket, which has SO_REUSEPORT.
    """
    reservation = socket.socket(listener.family)
    for member in (listener, reservation):
        member.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    # SO_REUSEADDR permits the bind despite connections in TIME_WAIT. Left on, it would permit any other bind.
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(listener.getsockname())
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    return reservation


def create_listener(host: str, port: int) -> socket.socket:
    """Return a TCP socket that listens on `host` and `port`. Raise OptionError if it cannot be bound."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        error_number = getattr(error, "errno", None) or 0
        detail = os.strerror(error_number) if error_number > 0 else "there is no such host or port"
        raise OptionError(f"Cannot listen on {format_address(host, port)}: {detail}.") from None


def format_address(host: str, port: int) -> str:
    """Return `host:port`, with brackets around an IPv6 address."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
