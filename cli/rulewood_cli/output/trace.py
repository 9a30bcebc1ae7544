"""Format a training trace: the candidate splits at each node."""

from rulewood.core.tracing import Step, TraceCandidate
from rulewood_cli.output.terminal import JsonObject, format_number, print_message, print_table

_MAX_PRINTED_NODES = 100


def serialize_step(step: Step) -> JsonObject:
    """Return the JSON of one node and its candidate splits."""
    return {
        "path": step.path,
        "depth": step.depth,
        "rows": step.rows,
        "counts": step.counts,
        "measure": step.measure,
        "impurity": step.impurity,
        "candidates": [
            {
                "feature": candidate.feature,
                "branches": candidate.branches,
                "impurities": candidate.impurities,
                "impurity": candidate.impurity,
                "gain": candidate.gain,
                "split_information": candidate.split_information,
                "gain_ratio": candidate.gain_ratio,
                "chosen": candidate.chosen,
            }
            for candidate in step.candidates
        ],
    }


def print_trace(steps: list[Step]) -> None:
    """Print a table of candidate splits for each node. For a large tree, print only the shallowest nodes."""
    indexes_by_depth = sorted(range(len(steps)), key=lambda index: steps[index].depth)
    for index in sorted(indexes_by_depth[:_MAX_PRINTED_NODES]):
        _print_step(steps[index])
    if omitted_count := len(indexes_by_depth[_MAX_PRINTED_NODES:]):
        print_message(f"{omitted_count:,} deeper nodes are not shown. --json lists them all.\n")


def _print_step(step: Step) -> None:
    counts = ", ".join(f"{label} {_format_weight(count)}" for label, count in step.counts.items() if count)
    print_message(step.path or "All rows", "bold")
    print_message(
        f"{_format_weight(step.rows)} rows{f' ({counts})' if counts else ''}, "
        f"{step.measure} {step.impurity:.4f}"
    )
    impurity_header = f"{step.measure[0].upper() + step.measure[1:]} after"
    print_table(
        ["Feature", impurity_header, "Gain", "Split information", "Gain ratio", "", "Branches"],
        map(_format_candidate, step.candidates),
    )
    print_message()


def _format_candidate(candidate: TraceCandidate) -> list[str]:
    scores = candidate.impurity, candidate.gain, candidate.split_information, candidate.gain_ratio
    branches = zip(candidate.branches, candidate.impurities, strict=True)
    return [
        candidate.feature,
        *(format_number(score, ".4f") for score in scores),
        "chosen" if candidate.chosen else "",
        "; ".join(f"{branch} ({impurity:.4f})" for branch, impurity in branches),
    ]


def _format_weight(weight: float) -> str:
    """Format a weighted row count with two decimals, or none if it is an integer."""
    return f"{weight:,.2f}".removesuffix(".00")
