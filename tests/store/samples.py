"""Hand-built models with values that databases are known to corrupt."""

import math
import struct
from dataclasses import fields, is_dataclass, replace

import numpy as np

from rulewood.bayes.predictor import NaiveBayes
from rulewood.bayes.settings import BayesSettings
from rulewood.core.number_notation import NumberNotation
from rulewood.core.schema import Feature, FeatureKind, Schema
from rulewood.core.value_domain import ValueDomain
from rulewood.exchange.flow_file import from_flow
from rulewood.explain.background import BackgroundDistribution, Histogram, MarginalDistribution
from rulewood.expressions.parser import parse_expression
from rulewood.expressions.syntax import Expression
from rulewood.mbr.predictor import ReferenceSet
from rulewood.mbr.settings import FeatureScale, MbrSettings
from rulewood.model import Model, Provenance
from rulewood.network.predictor import Network
from rulewood.network.scaling import StandardScaling
from rulewood.policy.definition import PinnedModel, Policy, PolicyClause, ReasonText
from rulewood.policy.steps import Derivation, ValueStep
from rulewood.preprocessing.predictor import Preparation, PreparedPredictor
from rulewood.preprocessing.steps import PreparationStep
from rulewood.rules.conditions import CategorySet, Interval
from rulewood.rules.rule import PointScale, Rule
from rulewood.rules.ruleset import HitPolicy, RuleSet
from rulewood.stats.contingency import CountTable
from rulewood_store.registry.versions import SerializedVersion

NUMBERS = (
    0.1 + 0.2,
    -0.0,
    0.0,
    5e-324,
    -2.2250738585072014e-308,
    1e308,
    -1.7976931348623157e308,
    2.0**53 + 2,
    1e22,
)
TEXTS = (
    "Aa", "AA", "aa ", "", "007", 'O\'Neil, Jr "x"', "'; DROP TABLE t; --", "%s ? :a \\N\t\r\n",
    "nul\0", "␀0000", "\ud83d", "😀", "😁", "信用", "x" * 70_000,
)  # fmt: skip
UNUSUAL_TEXT = "名 \0'%😀"
SCHEMA = Schema(
    (
        Feature("age", special_codes=(-9.0, -0.0), missing_markers=("999",), had_missing=True),
        Feature("unused", FeatureKind.ORDERED, ("low", "high"), refuse_unseen=True),
        Feature(UNUSUAL_TEXT, FeatureKind.CATEGORY, TEXTS, {"Aa": ("aA\0", "\ud83d")}, keep_case=True),
    ),
    Feature("outcome", FeatureKind.CATEGORY, ("bad", "good")),
    positive="bad",
)
PROVENANCE = Provenance(
    "by hand",
    {"z": 1, "a": [None, True]},
    "abc",
    {"left out": UNUSUAL_TEXT},
    {"auc": math.nan, "loss": math.inf, "x": -0.0},
)


def create_simple_model(threshold=30.0, features=("age",), labels=("bad", "good"), is_categorical=False):
    """Build a two-rule model whose first rule has one condition per name in `features`."""
    schema_features = [
        Feature(name, FeatureKind.CATEGORY, ("a",)) if is_categorical else Feature(name)
        for name in ("age", "income")
    ]
    conditions = tuple(
        CategorySet(name, ("a",)) if is_categorical else Interval(name, high=threshold) for name in features
    )
    rules = (
        Rule(1, conditions, (0.7, 0.3), counts=(30.0, 10.0)),
        Rule(2, (), (0.2, 0.8), counts=(10.0, 50.0)),
    )
    schema = Schema(tuple(schema_features), Feature("outcome", FeatureKind.CATEGORY, labels))
    return Model(schema, RuleSet(HitPolicy.FIRST, rules, (40.0, 60.0)), Provenance("tree"))


def create_rule_list_model():
    intervals = [
        *(Interval("age", number) for number in NUMBERS),
        *(Interval("age", high=number, high_closed=True, matches_missing=True) for number in NUMBERS),
        Interval("age", math.inf, -math.inf, low_closed=False, special_codes=(-9.0, -0.0)),
    ]
    category_sets = [
        CategorySet(UNUSUAL_TEXT, TEXTS),
        CategorySet(UNUSUAL_TEXT, (), True),
        CategorySet(UNUSUAL_TEXT, ("",), True, True),
    ]
    rules = [
        Rule(
            2**40 - index, (category_sets[index % 3], interval), (1 / 3, 2 / 3), counts=(5e-324, float(index))
        )
        for index, interval in enumerate(intervals)
    ]
    predictor = RuleSet(HitPolicy.FIRST, (*rules, Rule(0, (), (1.0, -0.0))), (10.0, 1e308))
    return Model(SCHEMA, predictor, PROVENANCE)


def create_scorecard_model():
    rules = (Rule(1, (), points=0), Rule(2, (Interval("age", 18.0),), points=-12, counts=(3.0, 4.0)))
    return Model(SCHEMA, RuleSet(HitPolicy.SUM, rules, (5.0, 6.0), PointScale(500.0, 19.5, 40.0)), PROVENANCE)


def create_regression_model():
    random_bits = np.random.default_rng(0).integers(0, 2**64, 500, np.uint64).view(np.float64)
    values = [*NUMBERS, math.nan, math.inf, -math.inf, *random_bits[np.isfinite(random_bits)].tolist()]
    rules = tuple(Rule(index, (), value=value, counts=(2.0,)) for index, value in enumerate(values))
    return Model(Schema((), Feature("amount")), RuleSet(HitPolicy.FIRST, rules, (9.0,)), PROVENANCE)


def create_bayes_model():
    counts = np.random.default_rng(0).integers(0, 3, (len(TEXTS) + 1, 2)) / 3
    tables = (CountTable("age", np.eye(6, 2) * 1e308, (-0.0, 5e-324)), CountTable(UNUSUAL_TEXT, counts))
    return Model(SCHEMA, NaiveBayes(np.array([0.0, 7.5]), tables, BayesSettings(0.1)), PROVENANCE)


def create_gaussian_model():
    table = CountTable("age", np.eye(4, 2) / 3, moments=np.array([[-0.0, 1 / 3], [5e-324, 1e200]]))
    return Model(SCHEMA, NaiveBayes(np.ones(2), (table,), BayesSettings(variance_floor=0.1)), PROVENANCE)


def create_mbr_model():
    ages = np.resize([*NUMBERS, math.nan], 2100)
    values = np.array([ages, np.resize([0.0, math.nan, 3.0], len(ages))])
    scales = (FeatureScale("age", -0.0, 1e308, 5e-324, 0.3), FeatureScale(UNUSUAL_TEXT))
    predictor = ReferenceSet(
        scales, values, np.arange(2100.0) % 2, 1 / np.arange(1.0, 2101), MbrSettings(3, 0.5)
    )
    return Model(SCHEMA, predictor, PROVENANCE)


def create_network_model():
    layers = (np.resize(NUMBERS, (5, 3)), np.arange(8.0).reshape(4, 2) / 3)
    return Model(
        SCHEMA, Network({"age": StandardScaling(-0.0, 1 / 3)}, layers, StandardScaling(1.0, 2.0)), PROVENANCE
    )


def create_preprocessed_model():
    steps = (
        PreparationStep("age", fill=1 / 3, clip=(-0.0, 1e308), scale=(5e-324, 0.1)),
        PreparationStep(UNUSUAL_TEXT, groups={TEXTS[0]: UNUSUAL_TEXT}),
    )
    return Model(SCHEMA, PreparedPredictor(Preparation(steps), create_mbr_model().body), PROVENANCE)


def create_policy_model():
    rules = (
        PolicyClause(
            (Interval("age", high=-0.0, special_codes=(-9.0,)), CategorySet(UNUSUAL_TEXT, ("Aa",), True)),
            UNUSUAL_TEXT,
            (("a", UNUSUAL_TEXT),),
        ),
    )
    bands = (PolicyClause((Interval("p_bad"),), "approve", (("limit", 0.1 + 0.2),)),)
    policy = Policy(
        UNUSUAL_TEXT,
        SCHEMA.features[::2],
        rules,
        bands,
        reason_texts={UNUSUAL_TEXT: ReasonText(UNUSUAL_TEXT, "R1")},
    )
    background = BackgroundDistribution(
        {"age": MarginalDistribution((5e-324,), (1.0,))}, {}, "p_bad", Histogram(1.0, (1.0,))
    )
    return replace(create_simple_model(), policy=policy, background=background)


def create_custom_policy_model():
    """Build a scorecard with non-default schema, policy and background settings."""
    protected = (Feature("region", FeatureKind.CATEGORY, ("north",), open_ended=True),)
    policy = Policy("text", (), (), (), ("accept",), None, {}, ("age",))
    histogram = Histogram(2.0, (0.5, 0.25), 0.25, (3.0,), ("a",), (1.0, 4.0), True)
    background = BackgroundDistribution(
        {"age": MarginalDistribution((1.0,), (0.75,), 0.25)}, {"age": histogram}, "p_bad", histogram
    )
    rule_set = replace(create_scorecard_model().body, scale=PointScale(500.0, 19.5, 40.0, "bad"))
    return Model(replace(SCHEMA, protected=protected), rule_set, PROVENANCE, policy, background)


def create_custom_mbr_model():
    """Build a kNN model with non-default distance settings and a discretization step."""
    preprocessing = Preparation((PreparationStep("unused", None, None, (0.5,), ("low", "high")),))
    scales = (FeatureScale("age", 1.0, 2.0, 3.0, 4.0), FeatureScale(UNUSUAL_TEXT))
    predictor = replace(
        create_mbr_model().body, scales=scales, settings=MbrSettings(3, 0.5, "squared", "sum", "distance")
    )
    return Model(SCHEMA, PreparedPredictor(preprocessing, predictor), PROVENANCE)


def create_custom_bayes_model():
    """Build a naive Bayes model with non-default hyperparameters."""
    return Model(
        SCHEMA, replace(create_bayes_model().body, settings=BayesSettings(0.1, 0.2, 0.3)), PROVENANCE
    )


def create_safeguarded_model():
    """Build a model with the fields that the samples with frozen digests cannot set."""
    age = replace(
        SCHEMA.features[0],
        training_range=(-5e-324, 0.1 + 0.2),
        notation=NumberNotation(True, True, "€"),
        is_boolean=True,
        fold_quotes=True,
        domain=ValueDomain("integer", ((0.0, 9.0),), ("x",), True, True),
    )
    schema = replace(SCHEMA, features=(age, *SCHEMA.features[1:]), is_positive_favorable=True)
    policy = replace(
        create_policy_model().policy,
        conditional_reason_texts=((Interval("age", high=-0.0), ReasonText(UNUSUAL_TEXT, "R2")),),
        has_specific_reasons=True,
        checks_predictor_inputs=False,
    )
    return replace(create_bayes_model(), schema=schema, policy=policy)


FLOW_TEXT = """FLOW WITH nulls = dmn
FIELD applied_on date WITH min = "2020-01-01"
FIELD `monthly debt` number WITH min = -5e-324, max = 0.30000000000000004
FIELD note text
FIELD is_owner boolean
LET ratio = `monthly debt` / months  # A comment.
MODEL risk = risk@7 WHEN not(is_owner)
TABLE grade priority
| ratio             | note          || grade {"A", "B"} | `the rate` |
| [0.1..0.2), > 0.5 | not("é", "|") || "A"              | -1e-300    |
| -                 | null          || "B"              | risk.p_bad |
| ELSE                              || "B"              | null       |
IF ratio * 2 > 0.86 THEN decline REASON K01 "Nul \\u0000 and 😀"
IF applied_on < date("2021-01-01") THEN refer REASON "No code"
ELSE approve WITH limit = floor(ratio), tier = "gold"
OUTPUT grade, parts = {a: [1, 2], b: note}
"""


def create_flow():
    """Build a flow with every kind of step, over a model with a derived feature."""
    derivation = Derivation((Feature("months"),), (ValueStep("age", parse_expression("months / 12")),))
    model = replace(create_simple_model(), derivation=derivation)
    return from_flow(
        FLOW_TEXT, lambda reference: PinnedModel(reference, SerializedVersion.from_model(model).digest, model)
    )


SAMPLES = (
    create_policy_model,
    create_simple_model,
    create_rule_list_model,
    create_scorecard_model,
    create_regression_model,
    create_bayes_model,
    create_gaussian_model,
    create_mbr_model,
    create_network_model,
    create_preprocessed_model,
    create_custom_policy_model,
    create_custom_mbr_model,
    create_custom_bayes_model,
    create_safeguarded_model,
    create_flow,
)


def to_comparable(value):
    """Convert `value` to a form that compares equal only if types, order and all bits are equal."""
    if isinstance(value, Expression):  # Its column in the source is not stored.
        return value.kind, value.names, to_comparable((value.value, value.operands))
    if is_dataclass(value):
        return type(value), [
            (field.name, to_comparable(getattr(value, field.name))) for field in fields(value)
        ]
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.flags.c_contiguous, value.flags.writeable, value.tobytes()
    if isinstance(value, dict):
        return dict, to_comparable(list(value.items()))
    if isinstance(value, tuple | list):
        return type(value), [to_comparable(element) for element in value]
    return type(value), struct.pack("d", value) if isinstance(value, float) else value
