"""The measurement types that topics yield, and their JSON storage."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

RESULTS_DIRECTORY = Path(__file__).parent / "results"


@dataclass(frozen=True)
class Comparison:
    """One Rulewood measurement and its baseline, which is a peer's measurement or a fixed limit."""

    label: str
    value: float
    baseline: float
    peer_name: str | None
    """None if `baseline` is a fixed limit."""
    unit: str
    target: float | None
    """The minimum acceptable `ratio`, or None if the row is informational."""
    higher_is_better: bool
    note: str = ""

    @property
    def ratio(self) -> float:
        """The improvement factor over `baseline`: above 1 if Rulewood is better."""
        numerator, denominator = (
            (self.value, self.baseline) if self.higher_is_better else (self.baseline, self.value)
        )
        return numerator / denominator if denominator else float("inf")

    @property
    def misses_target(self) -> bool:
        """Whether there is a target and `ratio` does not reach it."""
        return self.target is not None and not self.ratio >= self.target


@dataclass(frozen=True)
class GridCell:
    """One value in a two-dimensional table of results, such as algorithms by datasets."""

    grid: str
    row: str
    column: str
    value: float
    limit: float | None = None

    @property
    def misses_target(self) -> bool:
        """Whether there is a limit and `value` is not within it."""
        return self.limit is not None and not self.value <= self.limit


Measurement = Comparison | GridCell


def compare_with_fastest(
    label: str, value: float, peer_values: Mapping[str, float], unit: str, target: float, note: str = ""
) -> Comparison:
    """Compare `value` with the fastest peer, and append the other peers' values to `note`.

    A `unit` that ends in `/s` is a throughput. Any other is a duration.
    """
    is_throughput = unit.endswith("/s")
    fastest, *slower_peers = sorted(peer_values, key=peer_values.__getitem__, reverse=is_throughput)
    peer_notes = [f"{name} {format_number(peer_values[name])}" for name in slower_peers]
    note = "; ".join(filter(None, [note, *peer_notes]))
    return Comparison(label, value, peer_values[fastest], fastest, unit, target, is_throughput, note)


def compare_with_limit(label: str, value: float, limit: float, unit: str, note: str = "") -> Comparison:
    """Create a comparison that meets its target if `value` is at most `limit`."""
    return Comparison(label, value, limit, None, unit, 1, False, note)


def select_median_rounds(rounds: Sequence[Sequence[Measurement]]) -> list[Measurement]:
    """Select each measurement from the round in which its ratio, or a cell's value, is the median.

    CPU speed drifts between rounds, so both sides of a comparison must come from the same round.
    """

    def get_sort_key(measurement: Measurement) -> float:
        return measurement.value if isinstance(measurement, GridCell) else measurement.ratio

    return [sorted(row, key=get_sort_key)[len(row) // 2] for row in zip(*rounds, strict=True)]


def format_number(value: float) -> str:
    """Format `value` in millions from 1e6, as an integer from 100, and otherwise to 3 significant digits."""
    if value >= 1e6:
        return f"{value / 1e6:,.1f} M"
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def save_results(topic: str, measurements: Sequence[Measurement], environment: Mapping[str, str]) -> None:
    """Write the measurements of `topic` as JSON, replacing those of its previous run."""
    RESULTS_DIRECTORY.mkdir(exist_ok=True)
    results = {"environment": environment, "measurements": list(map(asdict, measurements))}
    (RESULTS_DIRECTORY / f"{topic}.json").write_text(json.dumps(results, indent=2, default=float) + "\n")


def load_results(topic: str) -> tuple[list[Measurement], dict[str, str]]:
    """Read the measurements and the environment description of the last run of `topic`."""
    results = json.loads((RESULTS_DIRECTORY / f"{topic}.json").read_text())
    measurements: list[Measurement] = [
        GridCell(**fields) if "grid" in fields else Comparison(**fields) for fields in results["measurements"]
    ]
    return measurements, results["environment"]
