"""The gRPC channel options of the clients."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

ChannelOptions: TypeAlias = Mapping[str, int | str] | Iterable[tuple[str, int | str]]

_DEFAULT_OPTIONS: dict[str, int | str] = {
    # The response to a full batch includes each rule's text, and can exceed gRPC's default limit of 4 MiB.
    "grpc.max_receive_message_length": 256 * 2**20,
    # By default, a process's channels to one address share a connection, and so reach one worker.
    "grpc.use_local_subchannel_pool": 1,
    # By default, the backoff grows to 120 s, and a host name is resolved at most every 30 s.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.dns_min_time_between_resolutions_ms": 1000,
    # Detect a peer that disappeared without closing the connection.
    "grpc.keepalive_time_ms": 30_000,
    "grpc.keepalive_timeout_ms": 20_000,
}


def merge_channel_options(overrides: ChannelOptions) -> list[tuple[str, int | str]]:
    """Return the default channel options, updated with `overrides`."""
    return list((_DEFAULT_OPTIONS | dict(overrides)).items())
