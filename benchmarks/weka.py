"""Training time from an ARFF file: `c45` against Weka's J48, and `prism` against Weka's Prism."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from benchmarks.harness import check_result, measure_min_seconds, run_in_rulewood_env, run_pinned_command
from benchmarks.measurements import Comparison
from benchmarks.synthetic import FEATURE_NAMES, SyntheticDataset, get_datasets

if TYPE_CHECKING:
    import polars as pl

JAR_PATH = os.environ.get("WEKA_JAR", "/usr/share/java/weka.jar")
J48 = "weka.classifiers.trees.J48"
_PRISM = "weka.classifiers.rules.Prism"
_TEST_ROW_COUNT = 5_000
_ACCURACY_TOLERANCE = 0.01


def run_weka(*arguments: object) -> str:
    """Run a Weka class, given with its options in `arguments`, and return its stdout."""
    # The serial garbage collector is the fastest on one core.
    command = ["java", "-XX:+UseSerialGC", "-Xms1g", "-Xmx2g", "-cp", JAR_PATH, *arguments]
    return run_pinned_command(command).decode()


def run_benchmark() -> Iterator[Comparison]:
    """Yield the training time of `c45` on numeric features, and of `prism` on nominal features."""
    dataset, _ = get_datasets(100_000)
    yield _compare_training(dataset, "c45", J48, is_nominal=False)
    yield _compare_training(dataset, "prism", _PRISM, is_nominal=True, stop="pure")


def _compare_training(
    dataset: SyntheticDataset, algorithm: str, classifier: str, is_nominal: bool, **options: object
) -> Comparison:
    """Compare the training time of `algorithm` with that of Weka's `classifier`, excluding startup.

    Rulewood is warmed up first. Weka's time on a 20-row file is subtracted from its time.
    """
    with TemporaryDirectory() as directory:
        training_path, test_path, tiny_path, model_path = (
            Path(directory, name) for name in ("training.arff", "held_out.arff", "tiny.arff", "weka.model")
        )
        run_in_rulewood_env(write_arff, dataset, is_nominal, training_path)
        run_in_rulewood_env(write_arff, dataset.get_test_set(_TEST_ROW_COUNT), is_nominal, test_path)
        run_in_rulewood_env(write_arff, dataset.head(20), is_nominal, tiny_path)
        seconds, accuracy, model_size = run_in_rulewood_env(
            measure_rulewood, training_path, test_path, algorithm, options
        )

        def measure_weka(path: Path) -> float:
            return measure_min_seconds(
                lambda: run_weka(classifier, "-t", path, "-no-cv", "-v", "-o", "-d", model_path), 1
            )

        startup_seconds = measure_weka(tiny_path)
        peer_seconds = measure_weka(training_path) - startup_seconds
        report = run_weka(classifier, "-l", model_path, "-T", test_path, "-o")
    peer_accuracy = float(re.findall(r"Correctly Classified Instances +\d+ +([\d.]+)", report)[-1]) / 100
    note = f"{model_size}; test accuracy {accuracy:.3f} vs {peer_accuracy:.3f}"
    check_result(
        accuracy >= peer_accuracy - _ACCURACY_TOLERANCE,
        f"accuracy of {algorithm} is within {_ACCURACY_TOLERANCE} of Weka's ({note})",
    )
    kind = "nominal" if is_nominal else dataset.kind
    label = f"{algorithm} training from a file, {dataset.row_count:,} {kind} rows"
    return Comparison(
        label, seconds, peer_seconds, f"Weka {classifier.rpartition('.')[2]}", "s", 5, False, note
    )


def write_arff(dataset: SyntheticDataset, is_nominal: bool, path: Path) -> None:
    """Write `dataset` to `path` as ARFF, with discretized features if `is_nominal`."""
    frame = _discretize_frame(dataset.to_frame()) if is_nominal else dataset.to_frame()
    attribute_type = "{low,middle,high}" if is_nominal else "numeric"
    attributes = "".join(f"@attribute {name} {attribute_type}\n" for name in FEATURE_NAMES)
    rows = frame.write_csv(include_header=False, float_precision=6)
    path.write_text(f"@relation synthetic\n{attributes}@attribute y {{0,1}}\n@data\n{rows}")


def _discretize_frame(frame: "pl.DataFrame") -> "pl.DataFrame":
    """Bin each feature into three levels, and replace `y` with a deterministic function of five features.

    The label is noise-free because Weka's Prism has no stopping criterion for noisy data.
    """
    import polars as pl

    levels = {name: (pl.col(name) > -0.5).cast(int) + (pl.col(name) > 0.5) for name in FEATURE_NAMES}
    features = (levels[name].replace_strict([0, 1, 2], ["low", "middle", "high"]) for name in FEATURE_NAMES)
    return frame.select(
        *features, y=(pl.sum_horizontal(levels[name] for name in FEATURE_NAMES[:5]) > 5).cast(int)
    )


def measure_rulewood(
    training_path: Path, test_path: Path, algorithm: str, options: dict[str, object]
) -> tuple[float, float, str]:
    """Return Rulewood's seconds to train from `training_path`, its test accuracy and its model size."""
    import polars as pl

    import rulewood

    def train_model() -> rulewood.Model:
        return rulewood.train(training_path, "y", algorithm, holdout=0, **options)

    model = train_model()
    rows = test_path.read_bytes().partition(b"@data\n")[2]
    table = pl.read_csv(rows, has_header=False, new_columns=[*FEATURE_NAMES, "y"])
    accuracy = (model.predict(table)["prediction"].cast(str).cast(int) == table["y"]).to_numpy().mean()
    return measure_min_seconds(train_model, 2), float(accuracy), model.body.size_description
