"""Tracing of tree induction: the impurity and candidate splits of each node."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class TraceCandidate:
    """One feature's best split of a node."""

    feature: str
    branches: tuple[str, ...]
    """The condition of each branch with rows."""
    impurities: tuple[float, ...]
    """The impurity of each of `branches`."""
    impurity: float
    """The weighted mean of `impurities`."""
    gain: float
    split_information: float | None
    """This and `gain_ratio` are set only for C4.5."""
    gain_ratio: float | None
    chosen: bool


@dataclass(frozen=True)
class Step:
    """The trace of one node."""

    path: str
    """The conditions that lead to the node. Empty at the root."""
    depth: int
    rows: float
    counts: dict[str, float]
    """The row weight of each class. Empty for a numeric target."""
    measure: str
    """The impurity criterion: entropy, Gini or variance."""
    impurity: float
    candidates: tuple[TraceCandidate, ...]


TraceListener: TypeAlias = Callable[[Step], object]
current_trace_listener: ContextVar[TraceListener | None] = ContextVar("listener", default=None)


@contextmanager
def use_trace_listener(listener: TraceListener | None) -> Iterator[None]:
    """Send each trace `Step` to `listener` for the duration of the block. None disables tracing."""
    token = current_trace_listener.set(listener)
    try:
        yield
    finally:
        current_trace_listener.reset(token)
