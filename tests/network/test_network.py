import tracemalloc
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy.special import softmax
from sklearn.metrics import log_loss, r2_score

import rulewood
from rulewood.core.schema import Feature, FeatureKind
from rulewood.errors import ModelError, OptionError
from rulewood.network.inputs import InputLayer
from rulewood.network.kernels import accumulate_gradient
from rulewood.network.layout import WeightLayout
from rulewood.network.learner import NetworkLearner
from rulewood.network.scaling import StandardScaling
from rulewood.synthetic import loan_applications
from rulewood.training.job import TrainingJob
from rulewood_store import Store

FEATURES = [Feature("x", special_codes=(-9.0,)), Feature("c", FeatureKind.CATEGORY, ("a", "b", "c"))]


def fit_model(table, target="y", **options):
    return rulewood.train(pl.DataFrame(table), target, "network", holdout=0, **options)


def encode_one_hot(features, scalings, block):
    """Encode `block` as a dense matrix of scaled numeric values and one-hot indicators."""
    columns = []
    for feature, scaling, values in zip(features, scalings, block, strict=True):
        if feature.is_numeric:
            z_scores = (values - scaling.center) / scaling.standard_deviation
            z_scores = np.where(
                abs(z_scores) > 4, np.sign(z_scores) * (4 + np.log(np.fmax(abs(z_scores) - 3, 1))), z_scores
            )
            columns.append(np.where(np.isnan(values) | np.isin(values, feature.special_codes), 0, z_scores))
        columns += [values == code for code in feature.special_codes or range(len(feature.categories))]
        columns.append(np.isnan(values))
    return np.array(columns, float).T


def run_forward_pass(layers, activations):
    for layer in layers:
        pre_activations = activations @ layer[:-1] + layer[-1]
        activations = np.maximum(pre_activations, 0)
    return pre_activations


@pytest.mark.parametrize("units", [[5, 1], [70, 3], [6, 66, 2]])
def test_gradient_matches_finite_differences(units):
    rng, scalings = np.random.default_rng(0), [StandardScaling(1, 2), StandardScaling()]
    block = np.array([[0.5, -9, np.nan, 30, -2, 3], [0, 1, 2, 3, np.nan, 1]])
    dense, inputs = encode_one_hot(FEATURES, scalings, block), InputLayer(FEATURES, scalings)
    layers = [
        rng.normal(0, 0.3, (fan_in + 1, fan_out)) for fan_in, fan_out in zip([7, *units], units, strict=False)
    ]
    targets, sample_weights = rng.integers(max(units[-1], 2), size=6), rng.random(6)

    def compute_loss():
        outputs = run_forward_pass(layers, dense)
        losses = (
            (outputs[:, 0] - targets) ** 2 / 2
            if units[-1] == 1
            else -np.log(softmax(outputs, 1)[range(6), targets])
        )
        return sample_weights @ losses

    layout = WeightLayout(8, units)
    weights, gradient = layout.pack_weights(layers), np.zeros(layout.weight_count, np.float32)
    batch = inputs.encode_block(block), targets.astype(np.float32), sample_weights.astype(np.float32)
    accumulate_gradient(
        *batch,
        inputs.input_offsets,
        layout.layer_table,
        weights,
        layout.allocate_activations(6),
        layout.allocate_activations(6),
        gradient,
    )
    for layer, layer_gradient in zip(layers, layout.unpack_weights(gradient), strict=True):
        for index in np.ndindex(layer.shape):
            base_loss = compute_loss()
            layer[index] += 1e-7
            assert layer_gradient[index] == pytest.approx(
                (compute_loss() - base_loss) / 1e-7, rel=1e-3, abs=1e-4
            )
            layer[index] -= 1e-7
    assert np.array_equal(layout.pack_weights(layout.unpack_weights(gradient)), gradient), (
        "padding must stay zero"
    )


@pytest.mark.parametrize("hidden", [64, "70,9", (3, 4, 5)])
def test_single_and_batch_scores_match_forward_pass_of_stored_weights(hidden, tmp_path):
    table = loan_applications(1500)
    model = fit_model(table, "housing", hidden=hidden, special="late_payments=0")
    with Store(f"sqlite:///{tmp_path}/store.db") as store:
        store.publish("housing", model)
        predictor = store.load("housing").body
    records = table.head(100).to_dicts()
    block = np.array([[feature.encode(row[feature.name]) for row in records] for feature in model.inputs])
    expected = softmax(
        run_forward_pass(predictor.layers, encode_one_hot(model.inputs, predictor.features.values(), block)),
        1,
    )
    answers = model.predict_many(records)
    assert np.array([list(answer.probabilities.values()) for answer in answers]) == pytest.approx(
        expected, abs=1e-5
    )
    assert answers == [model.predict_one(record) for record in records]


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-300, 0), (1.7e308, 0), (1, 1e12)])
def test_interaction_is_learned_at_any_scale(scale, offset):
    a, b = np.random.default_rng(0).uniform(-1, 1, (2, 3000))
    table = pl.DataFrame({"a": a * scale + offset, "b": b, "y": (a * b > 0).astype(int)})
    model = fit_model(table[:2000])
    assert ((model.predict(table[2000:])["p_1"] > 0.5) == table[2000:]["y"]).mean() > 0.95
    for extreme in (-1.79e308, 1.79e308, 5e-324):
        assert sum(model.predict_one({"a": extreme, "b": extreme}).probabilities.values()) == pytest.approx(1)


def test_regression_is_robust_to_outlier_and_special_code():
    x = np.random.default_rng(0).uniform(-3, 3, 3000)
    y = 1e6 + 1e3 * np.sin(x)
    x[:300], y[:300], x[300] = -999, 1e6 + 2e3, 1e300
    model = fit_model({"x": x, "y": y}, special="x=-999")
    grid = np.linspace(-3, 3, 50)
    assert r2_score(1e6 + 1e3 * np.sin(grid), model.predict(pl.DataFrame({"x": grid}))["value"]) > 0.98
    assert model.predict_one({"x": -999}).value == pytest.approx(1e6 + 2e3, abs=100)


def test_sample_weights_affect_probabilities():
    model = fit_model(
        {"x": ["a", "a", "b", "b"] * 1000, "y": [0, 1] * 2000, "w": [1, 4, 4, 1] * 1000}, weight="w"
    )
    probabilities = [model.predict_one({"x": x}).probabilities["1"] for x in "ab"]
    assert probabilities == pytest.approx([0.8, 0.2], abs=0.04)


def test_category_or_class_without_rows_is_treated_as_unseen():
    dataset, _ = TrainingJob.from_options("network", {}).read_dataset(
        pl.DataFrame({"c": list("abc") * 50, "y": list("pqr") * 50}), "y"
    )
    scorer = NetworkLearner().fit(dataset.take_rows(dataset.get_column(0) < 2)).compile(dataset.schema)
    absent, unseen, missing = scorer.score(np.array([[2, 3, np.nan]])).probabilities.T
    assert absent.tolist() == unseen.tolist() == missing.tolist()
    assert unseen[2] < 1e-4


def test_early_stopping_prevents_overfitting_noise():
    rng = np.random.default_rng(0)
    table = pl.DataFrame(rng.normal(size=(2000, 30))).with_columns(y=rng.integers(2, size=2000))
    stopped, unstopped = (
        fit_model(table[:1000], validation=fraction).predict(table[1000:]) for fraction in (0.1, 0)
    )
    assert log_loss(table["y"][1000:], stopped["p_1"]) < 0.72
    assert log_loss(table["y"][1000:], unstopped["p_1"]) > 1


def test_feature_with_50_000_categories_reduces_loss():
    rng = np.random.default_rng(0)
    shop, x = rng.permutation(200_000) % 50_000, rng.normal(size=200_000)
    y = (2 * x + 4 * (shop % 2) - 2 + rng.logistic(size=len(x)) > 0).astype(int)
    table = pl.DataFrame({"shop": shop, "x": x, "y": y})
    model = fit_model(table[20_000:], category="shop")
    assert len(model.schema["shop"].categories) > 49_000
    loss_with_shop, loss_without_shop = (
        log_loss(y[:20_000], candidate.predict(table[:20_000])["p_1"])
        for candidate in (model, fit_model(table[20_000:], ignore="shop"))
    )
    assert loss_with_shop < loss_without_shop - 0.03


def test_training_peak_memory_is_below_table_size():
    values = np.random.default_rng(0).normal(size=(200_000, 20))
    dataset, _ = TrainingJob.from_options("network", {}).read_dataset(
        pl.DataFrame(values).with_columns(y=values[:, 0] > 0), "y"
    )
    NetworkLearner(epochs=1).fit(dataset.sample_rows(500))
    tracemalloc.start()
    NetworkLearner(epochs=1).fit(dataset)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < values.nbytes


@pytest.mark.parametrize("hidden", [0, "many", "8,,8", 5000, [2] * 6, 1.5])
def test_invalid_hidden_option_is_rejected(hidden):
    with pytest.raises(OptionError, match="`hidden`"):
        fit_model({"x": [1, 2], "y": [0, 1]}, hidden=hidden)


def test_invalid_layer_shapes_or_weights_are_rejected():
    model = fit_model({"x": [1, 2] * 5, "y": [0, 1] * 5})
    first, last = model.body.layers
    for layers in [
        (first[1:], last),
        (first, last[:, 1:]),
        (first,),
        (first * np.nan, last),
        (first, last * 1e35),
    ]:
        with pytest.raises(ModelError):
            replace(model.body, layers=layers).compile(model.schema)
