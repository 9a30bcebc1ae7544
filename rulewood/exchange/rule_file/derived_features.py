"""The LET and SOURCE statements of a rule file, which define its derived features."""

from collections.abc import Sequence
from dataclasses import replace

from rulewood.core.column_names import normalize_name
from rulewood.core.schema import Feature, Schema
from rulewood.data.encoding.columns import ColumnEncoder
from rulewood.data.encoding.number_formats import NumberReader
from rulewood.data.inference.column_options import ColumnSpec
from rulewood.data.table import Table
from rulewood.derivation.compiled import CompiledDerivation
from rulewood.derivation.inference import infer_field
from rulewood.derivation.parser import NameBinder, build_derivation, parse_steps
from rulewood.errors import RuleTextError
from rulewood.exchange.rule_file.fields import parse_field
from rulewood.exchange.rule_file.statements import RuleFile
from rulewood.expressions.builder import ProgramSizeError
from rulewood.flows.language.fragments import split_lines
from rulewood.policy.steps import Derivation
from rulewood.rules.language.syntax import get_child_tokens, get_token_text

_KEYWORD_LENGTH = len("LET")


def parse_derivation(file: RuleFile, table: Table | None) -> Derivation | None:
    """Build the derivation of `file`, or return None if it has no LET statement.

    The type of a field comes from its SOURCE statement, or else its FIELD statement, or else `table`.

    Raises:
        RuleTextError: If a statement is invalid.
    """
    tokens = [get_child_tokens(statement)[0] for statement in file.get_statements("derived")]
    if not tokens:
        return None
    steps = parse_steps(
        [
            replace(split_lines(token)[0], line=token.line or 1, column=token.column or 1).slice(
                _KEYWORD_LENGTH
            )
            for token in tokens
        ]
    )
    statements = (*file.get_statements("declared"), *file.get_statements("source"))
    features = {feature.name: feature for feature in (parse_field(file, item) for item in statements)}
    declared_keys = set(map(normalize_name, features))
    columns = [name for name in (table.columns if table else ()) if normalize_name(name) not in declared_keys]
    roles = {
        get_token_text(get_child_tokens(statement)[0]): role
        for kind, role in (("protected", "protected"), ("target", "the target"))
        for statement in file.get_statements(kind)
    }
    binder = NameBinder(steps, [*features, *columns, *roles.keys() - {*features, *columns}], roles)
    if table and (undeclared_names := [name for name in binder.column_names if name not in features]):
        features |= _infer_fields(table, undeclared_names)
    try:
        return build_derivation(binder.steps, [features[name] for name in binder.column_names])
    except ProgramSizeError as error:
        raise RuleTextError(steps[0].line, 1, str(error)) from None


def _infer_fields(table: Table, names: Sequence[str]) -> dict[str, Feature]:
    """Infer the feature of each of the columns `names`."""
    frame = table.read_all(set(names))
    encoder = ColumnEncoder(frame, NumberReader(table.decimal_separator, table.default_decimal_separator))
    with table.add_error_location(range(frame.height)):
        return {
            name: infer_field(ColumnSpec(Feature(name)), frame.get_column(name), encoder) for name in names
        }


def validate_derivation(derivation: Derivation, schema: Schema) -> None:
    """Check `derivation` against the `schema` of the rules, whose target may be undeclared.

    Raises:
        RuleTextError: If an expression reads the target.
        ModelError: If the rules test a derived feature as another type.
    """
    names = [field.name for field in derivation.fields]
    NameBinder(derivation.steps, names, {schema.target.name: "the target"})
    CompiledDerivation.from_derivation(derivation).validate_features(schema.features)
