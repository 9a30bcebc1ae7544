"""SQL that validates a column and encodes it as `Feature.encode` does."""

from collections.abc import Iterable
from dataclasses import replace

from rulewood.core.dates import format_day_number
from rulewood.core.schema import Feature, FeatureKind
from rulewood.core.values import NUMERIC_MISSING_MARKERS
from rulewood.exchange.sql.case_expressions import build_case_expression
from rulewood.exchange.sql.dialects import SqlDialect
from rulewood.exchange.sql.predicates import ColumnPredicateBuilder
from rulewood.exchange.sql.staged_query import StagedQuery
from rulewood.exchange.sql.text_functions import build_date_parser
from rulewood.rules.atoms import FeatureAtoms

_MISSING_MARKERS = tuple(sorted(NUMERIC_MISSING_MARKERS))
_BOOLEAN_SPELLINGS = {"false": ("no", "n", "f"), "true": ("yes", "y", "t")}


def create_column_builder(feature: Feature, dialect: SqlDialect, column: str) -> ColumnPredicateBuilder:
    """Create the predicate builder for the raw values of `feature` in the expression `column`."""
    return ColumnPredicateBuilder(FeatureAtoms(feature, ()), dialect, "", column)


def build_number_check(features: Iterable[Feature], dialect: SqlDialect, alias: str) -> str:
    """Build a condition that fails the query at an invalid number in `features`, and is otherwise true."""
    builders = [
        ColumnPredicateBuilder(FeatureAtoms(feature, ()), dialect, alias)
        for feature in features
        if feature.is_numeric
    ]
    branches = [(builder.invalid_number_predicate, builder.error_expression) for builder in builders]
    branches += [check for builder in builders for check in builder.iter_notation_checks()]
    return f"{build_case_expression(dict.fromkeys(branches), '1')} = 1"


def build_category_code(builder: ColumnPredicateBuilder) -> str:
    """Build the category code of the builder's column, or NULL for a missing value."""
    unseen_code = builder.feature.unseen_code
    branches = [(builder.build_predicate(2 << code), str(code)) for code in range(unseen_code)]
    return build_case_expression([*branches, (builder.missing_predicate, "NULL")], str(unseen_code))


def add_field_column(query: StagedQuery, feature: Feature, column: str) -> str:
    """Add the encoding of the input table's `column`, and return its name. A text field stays text."""
    dialect, name = query.dialect, feature.name
    if feature.kind is FeatureKind.TEXT:
        text = dialect.cast_to_exact_text(column)
        has_fraction = dialect.build_character_predicate(text, "[.]")  # Databases format doubles differently.
        is_number = f"{has_fraction} AND NOT ({dialect.build_text_type_predicate(column)})"
        query.add_check(is_number, f"Not text in {name}: ", column, reads_table=True)
        return query.add_column(text, reads_table=True)
    if feature.kind is FeatureKind.DATE:
        return _add_date_column(query, feature, column)
    if feature.kind is FeatureKind.BOOLEAN:
        category = replace(
            feature,
            kind=FeatureKind.CATEGORY,
            spellings=_BOOLEAN_SPELLINGS,
            missing_markers=_MISSING_MARKERS,
            refuse_unseen=False,
        )
        builder = create_column_builder(category, dialect, column)
        query.add_check(builder.unseen_predicate, f"Not true or false in {name}: ", column, reads_table=True)
    else:
        builder = create_column_builder(feature, dialect, column)
    sql = builder.number_expression if feature.is_numeric else build_category_code(builder)
    return query.add_number_column(sql, reads_table=True)


def _add_date_column(query: StagedQuery, feature: Feature, column: str) -> str:
    """Add the day number of `column`, and the checks of its format and bounds."""
    dialect = query.dialect
    text = query.add_column(dialect.cast_to_text(column), "text", reads_table=True)
    day_number = query.add_number_column(build_date_parser(query, text))
    markers = Feature(feature.name, FeatureKind.CATEGORY, missing_markers=_MISSING_MARKERS)
    query.add_check(
        f"{day_number} IS NULL AND NOT ({create_column_builder(markers, dialect, text).missing_predicate})",
        f"Not a date in the format YYYY-MM-DD in {feature.name}: ",
        text,
    )
    for bound, operator, word in zip(feature.bounds or (), "<>", ("Before", "After"), strict=False):
        if bound is not None:
            message = f"{word} {format_day_number(bound)} in {feature.name}: "
            query.add_check(f"{day_number} {operator} {int(bound)}", message, text)
    return day_number
