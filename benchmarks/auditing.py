"""The run time of `check` and `diff` on 1,000 rules."""

from collections.abc import Iterator
from functools import partial

from benchmarks.harness import check_result, measure_min_seconds, run_in_rulewood_env
from benchmarks.measurements import Comparison, compare_with_limit
from benchmarks.synthetic import SyntheticDataset, get_datasets

_RULE_COUNT = 1000


def run_benchmark() -> Iterator[Comparison]:
    """Yield the run time of each operation on a numeric and on a mixed tree."""
    for dataset in get_datasets(200_000):
        for label, seconds, note in run_in_rulewood_env(measure_operations, dataset):
            yield compare_with_limit(f"{label}, {_RULE_COUNT:,} {dataset.kind} rules", seconds, 2, "s", note)


def measure_operations(dataset: SyntheticDataset) -> list[tuple[str, float, str]]:
    """Time `check` and two kinds of `diff`, and return a label, the seconds and a note for each."""
    import rulewood

    frame = dataset.to_frame()
    train_tree = partial(
        rulewood.train, target="y", max_rules=_RULE_COUNT, prune="none", positive=1, holdout=0
    )
    model, retrained_model = train_tree(frame), train_tree(frame.tail(len(frame) * 3 // 4))
    check_result(len(model.body.rules) == _RULE_COUNT, f"the tree has {_RULE_COUNT} rules")
    run_audit = partial(rulewood.check, model, monotone="x1=up")
    seconds = measure_min_seconds(run_audit, 2)
    timings = [("check", seconds, ", ".join(sorted({check.status for check in run_audit().checks})))]
    model_pairs = {
        "diff of two cut-offs": (
            model.with_policy("CUTOFF probability 0.5"),
            model.with_policy("CUTOFF probability 0.4"),
        ),
        "diff after retraining": (model, retrained_model),
    }
    for label, models in model_pairs.items():
        regions = rulewood.diff(*models)
        note = f"{regions.region_count:,} regions" + ", search incomplete" * (not regions.is_complete)
        timings.append((label, measure_min_seconds(partial(rulewood.diff, *models), 1), note))
    return timings
