"""The scorecard learner: rules of up to three conditions, each with integer points."""

import math
from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np

from rulewood import progress
from rulewood.core.adverse_class import infer_adverse_class
from rulewood.core.constraints import MIN_SUPPORT_HELP, MONOTONE_HELP, parse_monotone_directions
from rulewood.core.dataset import Dataset
from rulewood.core.learner import Learner
from rulewood.errors import DataError
from rulewood.options import PositiveInt, Proportion, option
from rulewood.rules.counting import recount_rules
from rulewood.rules.rule import PointScale, Rule
from rulewood.rules.ruleset import HitPolicy, RuleSet
from rulewood.scorecard.feature_bins import bin_features
from rulewood.scorecard.logistic import Coefficients, LogisticProblem, Term
from rulewood.scorecard.model_selection import fit_coefficients

BaseScore = Annotated[float, msgspec.Meta(ge=-1e6, le=1e6)]
BaseOdds = Annotated[float, msgspec.Meta(ge=1e-6, le=1e6)]
PointsToDoubleOdds = Annotated[float, msgspec.Meta(ge=1, le=1e6)]


@dataclass(frozen=True)
class ScorecardLearner(Learner):
    produces_rules = True
    supports_multiclass = False

    max_rules: PositiveInt = option(32, "Maximum number of rules.")
    base_score: BaseScore = option(600.0, "The score that corresponds to the base odds.")
    base_odds: BaseOdds = option(50.0, "The odds of good to bad at the base score.")
    points_to_double: PointsToDoubleOdds = option(20.0, "The points that double the odds of good to bad.")
    monotone: tuple[str, ...] = option((), MONOTONE_HELP)
    min_support: Proportion = option(0.005, MIN_SUPPORT_HELP)

    def fit(self, data: Dataset) -> RuleSet:
        schema = data.schema
        if len(schema.labels) != 2:
            raise DataError(
                "Only binary classification is supported by a scorecard, and "
                f"{schema.target.name!r} has {len(schema.labels)} classes. Try `algorithm='tree'`."
            )
        feature_bins, bins = bin_features(data, parse_monotone_directions(self.monotone, schema))
        adverse_class = infer_adverse_class(schema) or _find_minority_class(data)
        weights = np.ones(len(data)) if data.weights is None else data.weights.copy()
        problem = LogisticProblem(
            feature_bins,
            bins,
            (data.class_indexes == schema.labels.index(adverse_class)).astype(np.float64),
            weights,
        )
        coefficients = fit_coefficients(problem, data, self.max_rules, self.min_support)
        rules = tuple(
            Rule(
                number,
                tuple(feature_bins[feature].build_condition(mask) for feature, mask in term),
                points=points,
            )
            for number, (term, points) in enumerate(self._compute_points(coefficients, problem).items(), 1)
        )
        scale = PointScale(self.base_score, self.base_odds, self.points_to_double, adverse_class)
        return recount_rules(RuleSet(HitPolicy.SUM, rules, scale=scale), data)

    def _compute_points(self, coefficients: Coefficients, problem: LogisticProblem) -> dict[Term, int]:
        """Convert `coefficients` to integer points, sorted by feature. The base term offsets the rounding."""
        points_per_log_odds = -self.points_to_double / math.log(2)
        points = {term: round(points_per_log_odds * coefficients[term]) for term in sorted(coefficients)}
        points = {term: term_points for term, term_points in points.items() if term_points or not term}
        intercept_shift = 0.0
        if len(coefficients) > 1:
            rounded = np.array(
                [
                    points.get(term, 0) / points_per_log_odds if term else coefficients[()]
                    for term in coefficients
                ]
            )
            bitsets = problem.build_row_bitsets(list(coefficients))
            intercept_shift = problem.fit_intercept_shift(bitsets, rounded)
        points[()] = round(
            self.base_score
            + points_per_log_odds * (coefficients[()] + intercept_shift + math.log(self.base_odds))
        )
        return points


def _find_minority_class(data: Dataset) -> str:
    """Return the class with less weight, and emit a notice that it is treated as adverse."""
    totals = np.bincount(data.class_indexes, data.weights, 2)
    minority_class = data.schema.labels[int(totals[1] <= totals[0])]
    if data.subset_indexes is None:  # Emit once, not for each fold.
        progress.emit_notice(
            f"A high score means that {minority_class!r}, the rarer class, is unlikely. "
            "To name the bad outcome yourself, give `positive`."
        )
    return minority_class
