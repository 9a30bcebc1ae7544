"""Policy bands, which map ranges of a probability, score or value, or sets of classes, to decisions."""

import math
from collections.abc import Sequence
from itertools import combinations

from lark import Token

from rulewood.core.adverse_class import require_adverse_class
from rulewood.core.output_columns import (
    PROBABILITY_PREFIX,
    ColumnRole,
    format_probability_column,
    list_predictor_columns,
)
from rulewood.core.schema import Feature, FeatureKind
from rulewood.core.trained_model import TrainedModel
from rulewood.core.values import format_exact_number
from rulewood.policy.definition import APPROVE, DECLINE, PolicyClause
from rulewood.rules.analysis.regions import simplify_boundary
from rulewood.rules.atoms import MISSING_BIT, FeatureAtoms, get_lowest_set_bit
from rulewood.rules.conditions import CategorySet, Condition, Interval
from rulewood.rules.language.syntax import (
    SyntaxNode,
    create_syntax_error,
    get_child_tokens,
    get_token_text,
    parse_number_token,
)


def list_result_fields(model: TrainedModel) -> list[Feature]:
    """List the result columns of `model` that a band can test, as features."""
    schema = model.schema
    return [
        Feature(column.name, FeatureKind.CATEGORY, schema.labels, keep_case=schema.target.keep_case)
        if column.role is ColumnRole.PREDICTION
        else Feature(column.name)
        for column in list_predictor_columns(schema, model.body)
        if column.role is not ColumnRole.RULE
    ]


def validate_bands(
    bands: Sequence[PolicyClause], statements: Sequence[Token], model: TrainedModel
) -> tuple[PolicyClause, ...]:
    """Check that `bands` partition the domain of one result column, and return them as a tuple.

    Raises:
        RuleTextError: If the bands test different columns, overlap or leave a gap, or one is empty. The
            location is that of the band's item in `statements`.
    """
    for band, statement in zip(bands, statements, strict=True):
        if len(band.conditions) != 1 or band.conditions[0].feature != bands[0].conditions[0].feature:
            raise create_syntax_error(statement, "every band tests the same one column of the result")
    conditions = [band.conditions[0] for band in bands]
    (band_field,) = (field for field in list_result_fields(model) if field.name == conditions[0].feature)
    domain = _build_domain_condition(band_field)
    atoms = FeatureAtoms(band_field, [*conditions, domain])
    domain_mask = atoms.compute_mask(domain)
    if band_field.name == "score":  # Scores are integers, so exclude atoms that contain no integer.
        for atom, (low, high) in enumerate(zip(atoms.cuts, atoms.cuts[1:], strict=False), start=1):
            domain_mask &= ~((math.ceil(low) >= high) << atom + 1)
    masks = [atoms.compute_mask(condition) & domain_mask for condition in conditions]
    for mask, statement in zip(masks, statements, strict=True):
        if not mask:
            raise create_syntax_error(statement, f"{band_field.name} can never be in this band")
    for first, second in combinations(range(len(bands)), 2):
        if overlap := masks[first] & masks[second]:
            other_line = statements[first].line
            raise create_syntax_error(
                statements[second],
                f"this band overlaps the one on line {other_line} {_format_lowest_atom(atoms, overlap)}",
            )
    if gap := domain_mask & ~sum(masks):
        raise create_syntax_error(statements[-1], f"no band holds {_format_lowest_atom(atoms, gap)}")
    return tuple(bands)


def _build_domain_condition(band_field: Feature) -> Condition:
    """Build the condition that every possible value of `band_field` satisfies."""
    if not band_field.is_numeric:
        return CategorySet(band_field.name, band_field.categories)
    return (
        Interval(band_field.name, 0, 1, high_closed=True)
        if band_field.name.startswith(PROBABILITY_PREFIX)
        else Interval(band_field.name)
    )


def _format_lowest_atom(atoms: FeatureAtoms, mask: int) -> str:
    """Describe the lowest non-missing atom in `mask`, for an error message."""
    atom, name = get_lowest_set_bit(mask & ~MISSING_BIT).bit_length() - 2, atoms.feature.name
    if not atoms.feature.is_numeric:
        return f"where {name} is {atoms.feature.categories[atom]!r}"
    if not atom:
        return f"for the lowest values of {name}"
    simplified_boundary = simplify_boundary(boundary := atoms.cuts[atom - 1])
    qualifier = "just above " * (simplified_boundary != boundary)
    return f"where {name} is {qualifier}{format_exact_number(simplified_boundary)}"


def build_cut_off_bands(
    statement: SyntaxNode | None, model: TrainedModel
) -> tuple[PolicyClause, PolicyClause]:
    """Build the bands that approve an adverse probability below the cut-off and decline all others.

    If the CUTOFF `statement` is None, the cut-off is 0.5, which assumes equal misclassification costs. With a
    favorable class, the bands approve a probability of that class at or above the cut-off.
    """
    favorable = model.schema.favorable
    column_name = format_probability_column(
        require_adverse_class(model.schema) if favorable is None else favorable
    )
    cut_off = 0.5 if statement is None else _parse_cut_off(statement, model)
    below, above = Interval(column_name, high=cut_off), Interval(column_name, low=cut_off)
    approved, declined = (below, above) if favorable is None else (above, below)
    return PolicyClause((approved,), APPROVE), PolicyClause((declined,), DECLINE)


def _parse_cut_off(statement: SyntaxNode, model: TrainedModel) -> float:
    """Convert a CUTOFF statement with costs, an approval rate or a probability to a probability cut-off."""
    method, *arguments = get_child_tokens(statement)
    match get_token_text(method).lower().replace("_", "-"), list(map(parse_number_token, arguments)):
        case "costs", [false_approval_cost, false_decline_cost] if (
            min(false_approval_cost, false_decline_cost) > 0
        ):
            cost = false_approval_cost if model.schema.is_positive_favorable else false_decline_cost
            return cost / (false_approval_cost + false_decline_cost)
        case "approval-rate", [rate] if 0 < rate < 1:
            return find_cut_off(model, rate, statement)
        case "probability", [probability] if 0 < probability < 1:
            return probability
    raise create_syntax_error(
        statement, "write CUTOFF costs 5, 1 or CUTOFF approval-rate 0.8 or CUTOFF probability 0.2"
    )


def find_cut_off(model: TrainedModel, rate: float, statement: SyntaxNode) -> float:
    """Return the loosest cut-off that approves at most the fraction `rate` of the training rows.

    Raises:
        RuleTextError: If the model has no cut-off table, or every cut-off approves more than `rate`.
    """
    table = model.provenance.data.get("cut_offs")
    if not table:
        raise create_syntax_error(
            statement, "an approval rate needs a version that was trained with `positive`"
        )
    eligible_cut_offs = [row["cut_off"] for row in table if row["approval_rate"] <= rate + 1e-9]
    if not eligible_cut_offs:
        raise create_syntax_error(
            statement, f"the strictest cut-off approves {table[0]['approval_rate']:.1%} already"
        )
    return float(min(eligible_cut_offs) if model.schema.is_positive_favorable else max(eligible_cut_offs))
