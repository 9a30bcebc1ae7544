"""The row mapping for what flows, computed policies and derived features add to a version."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from sqlalchemy import Column, Double, Integer, Table

from rulewood.core.schema import Feature
from rulewood.exchange.codec.schema import StoredFeature
from rulewood.model import Model
from rulewood.policy.definition import ModelStep, PinnedModel, Policy, PolicyClause, ReasonText, Step
from rulewood.policy.steps import Derivation, TableHitPolicy, TableOutput, TableRow, TableStep, ValueStep
from rulewood_store.database.column_types import HASH_TYPE, NAME_TYPE, TEXT_TYPE
from rulewood_store.serialization.expressions import ExpressionCodec
from rulewood_store.serialization.text import from_json, to_json
from rulewood_store.serialization.version_rows import (
    FLOW_DIGEST_FORMAT,
    RowsByTable,
    ValuesByColumn,
    content_table,
)


def _declare_table(name: str, keys: list[str], *value_columns: Column[Any]) -> Table:
    """Declare the content table `rulewood_flow_{name}`."""
    return content_table(f"rulewood_flow_{name}", keys, *value_columns, digest_format=FLOW_DIGEST_FORMAT)


fields_table = _declare_table(
    "fields",
    ["field"],
    Column("scope", NAME_TYPE, nullable=False),
    Column("name", TEXT_TYPE, nullable=False),
    Column("kind", NAME_TYPE, nullable=False),
    Column("minimum", Double),
    Column("maximum", Double),
    Column("settings", TEXT_TYPE, nullable=False),
)
steps_table = _declare_table(
    "steps",
    ["step"],
    Column("name", TEXT_TYPE, nullable=False),
    Column("kind", NAME_TYPE, nullable=False),
    Column("line", Integer, nullable=False),
    Column("expression", TEXT_TYPE),
    Column("hit_policy", NAME_TYPE),
    Column("model_reference", TEXT_TYPE),
    Column("model_digest", HASH_TYPE),
)
table_columns_table = _declare_table(
    "table_columns",
    ["step", "column_index"],
    Column("kind", NAME_TYPE, nullable=False),
    Column("header", TEXT_TYPE, nullable=False),
    Column("priorities", TEXT_TYPE),
    Column("default_value", TEXT_TYPE),
)
table_rows_table = _declare_table(
    "table_rows", ["step", "row_index"], Column("line", Integer, nullable=False)
)
table_cells_table = _declare_table(
    "table_cells", ["step", "row_index", "column_index"], Column("text", TEXT_TYPE, nullable=False)
)
rules_table = _declare_table(
    "rules",
    ["clause"],
    Column("text", TEXT_TYPE),
    Column("reason_code", TEXT_TYPE),
    Column("reason_text", TEXT_TYPE),
)
outputs_table = _declare_table(
    "outputs",
    ["output"],
    Column("clause", Integer),
    Column("name", TEXT_TYPE, nullable=False),
    Column("expression", TEXT_TYPE, nullable=False),
)


def to_rows(model: Model, compute_digest: Callable[[Model], str]) -> RowsByTable:
    """Serialize the derivation and the computed policy of `model`. A model with neither has no rows.

    `compute_digest` returns the digest of a model that a MODEL step runs.

    Raises:
        StoreError: If an expression has no text that parses back to it.
    """
    rows: RowsByTable = defaultdict(list)
    codec = ExpressionCodec()
    features_by_scope: dict[str, tuple[Feature, ...]] = {}
    if (policy := model.policy) and policy.is_computed:
        features_by_scope = {"policy": policy.fields, "tested value": policy.tested_values}
        for step in policy.steps:
            _add_step_rows(rows, step, codec, compute_digest)
        _add_clause_rows(rows, policy, codec)
    if model.derivation:
        features_by_scope["derivation"] = model.derivation.fields
        for step in model.derivation.steps:
            expression = codec.format(step.expression)
            rows[steps_table].append(
                (len(rows[steps_table]), step.name, "derive", step.line, expression, None, None, None)
            )
    for scope, features in features_by_scope.items():
        for feature in features:
            bounds, settings = feature.bounds or (None, None), to_json(StoredFeature.from_feature(feature))
            rows[fields_table].append(
                (len(rows[fields_table]), scope, feature.name, feature.kind, *bounds, settings)
            )
    return dict(rows)


def list_pinned_versions(tables: Mapping[Table, ValuesByColumn]) -> dict[str, str]:
    """Return the reference of each model that a version's MODEL steps run, by digest."""
    steps = tables.get(steps_table, {})
    pairs = zip(steps.get("model_digest", ()), steps.get("model_reference", ()), strict=True)
    return {digest: reference for digest, reference in pairs if digest is not None}


def complete_policy(policy: Policy, rows: RowsByTable, get_model: Callable[[str], Model]) -> Policy:
    """Add the flow rows to the plain parts in `policy`. `get_model` returns the model that has a digest."""
    if not (rows[rules_table] or rows[outputs_table]):
        return policy
    codec = ExpressionCodec()
    outputs_by_clause = defaultdict(list)
    for _, clause_index, name, text in rows[outputs_table]:
        outputs_by_clause[clause_index].append((name, codec.parse(text)))
    clauses: list[PolicyClause] = [
        replace(
            clause,
            computed_outputs=tuple(outputs_by_clause[index]),
            reason=None if reason_text is None else ReasonText(reason_text, reason_code),
        )
        for clause, (index, _, reason_code, reason_text) in zip(
            (*policy.rules, *policy.bands), rows[rules_table], strict=True
        )
    ]
    return replace(
        policy,
        fields=_decode_features(rows, "policy"),
        tested_values=_decode_features(rows, "tested value"),
        rules=tuple(clauses[: len(policy.rules)]),
        bands=tuple(clauses[len(policy.rules) :]),
        steps=tuple(_iter_decoded_steps(rows, codec, get_model)),
        outputs=tuple(outputs_by_clause[None]),
    )


def decode_derivation(rows: RowsByTable) -> Derivation | None:
    """Deserialize the derived features, or return None if the version has none."""
    codec = ExpressionCodec()
    steps = tuple(
        ValueStep(name, codec.parse(expression, line), line=line)
        for _, name, kind, line, expression, *_ in rows[steps_table]
        if kind == "derive"
    )
    fields = _decode_features(rows, "derivation")
    return Derivation(fields, steps) if steps or fields else None


def _add_step_rows(
    rows: RowsByTable, step: Step, codec: ExpressionCodec, compute_digest: Callable[[Model], str]
) -> None:
    """Append the rows of a LET, MODEL or TABLE step."""
    index, expression, hit_policy, reference, digest = len(rows[steps_table]), None, None, None, None
    if isinstance(step, ValueStep):
        kind, expression = "condition" if step.is_implicit else "let", step.expression
    elif isinstance(step, ModelStep):
        assert isinstance(step.pinned.model, Model)
        kind, expression = "model", step.condition
        reference, digest = step.pinned.reference, compute_digest(step.pinned.model)
    else:
        kind, hit_policy = "table", step.hit_policy
        _add_table_rows(rows, index, step, codec)
    text = None if expression is None else codec.format(expression)
    rows[steps_table].append((index, step.name, kind, step.line, text, hit_policy, reference, digest))


def _add_table_rows(rows: RowsByTable, step_index: int, step: TableStep, codec: ExpressionCodec) -> None:
    """Append the columns, rows and cells of a decision table."""
    columns: list[tuple[str | None, ...]] = [
        ("input", codec.format(node), None, None) for node in step.inputs
    ]
    for output in step.outputs:
        priorities = to_json(list(map(codec.format, output.priorities))) if output.priorities else None
        default = None if output.default is None else codec.format(output.default)
        columns.append(("output", output.name, priorities, default))
    rows[table_columns_table] += [(step_index, index, *column) for index, column in enumerate(columns)]
    for row_index, row in enumerate(step.rows):
        rows[table_rows_table].append((step_index, row_index, row.outputs[0].line))
        rows[table_cells_table] += [
            (step_index, row_index, index, codec.format(cell))
            for index, cell in enumerate((*row.tests, *row.outputs))
        ]


def _add_clause_rows(rows: RowsByTable, policy: Policy, codec: ExpressionCodec) -> None:
    """Append the text and the reason of each rule and band, and the computed outputs."""
    from rulewood.flows.language.outline import list_rule_texts  # Only a flow loads the parser.

    texts = [*list_rule_texts(policy.source), *[None] * len(policy.bands)]
    outputs: list[tuple[int | None, str, str]] = []
    for index, (clause, text) in enumerate(zip((*policy.rules, *policy.bands), texts, strict=True)):
        reason = (clause.reason.code, clause.reason.text) if clause.reason else (None, None)
        rows[rules_table].append((index, text, *reason))
        outputs += [(index, name, codec.format(node)) for name, node in clause.computed_outputs]
    outputs += [(None, name, codec.format(node)) for name, node in policy.outputs]
    rows[outputs_table] = [(index, *output) for index, output in enumerate(outputs)]


def _decode_features(rows: RowsByTable, scope: str) -> tuple[Feature, ...]:
    """Deserialize the fields of one `scope`."""
    return tuple(
        from_json(row[-1], StoredFeature).to_feature() for row in rows[fields_table] if row[1] == scope
    )


def _iter_decoded_steps(
    rows: RowsByTable, codec: ExpressionCodec, get_model: Callable[[str], Model]
) -> Iterator[Step]:
    """Yield the policy's steps in order."""
    rows_by_step: defaultdict[int, RowsByTable] = defaultdict(lambda: defaultdict(list))
    for table in (table_columns_table, table_rows_table, table_cells_table):
        for row in rows[table]:
            rows_by_step[row[0]][table].append(row[1:])
    for index, name, kind, line, text, hit_policy, reference, digest in rows[steps_table]:
        if kind in ("let", "condition"):
            yield ValueStep(name, codec.parse(text, line), is_implicit=kind == "condition", line=line)
        elif kind == "model":
            pinned = PinnedModel(reference, digest, get_model(digest))
            yield ModelStep(name, pinned, None if text is None else codec.parse(text, line), line=line)
        elif kind == "table":
            yield _decode_table(name, TableHitPolicy(hit_policy), line, rows_by_step[index], codec)


def _decode_table(
    name: str, hit_policy: TableHitPolicy, line: int, rows: RowsByTable, codec: ExpressionCodec
) -> TableStep:
    """Deserialize a decision table from its own `rows`, which have no `step` column."""
    inputs, outputs = [], []
    for _, kind, header, priorities, default in rows[table_columns_table]:
        if kind == "input":
            inputs.append(codec.parse(header, line + 1))
        else:
            values = tuple(codec.parse(text, line + 1) for text in json.loads(priorities or "[]"))
            outputs.append(
                TableOutput(header, values, None if default is None else codec.parse(default, line))
            )
    cells = defaultdict(list)
    for row_index, _, text in rows[table_cells_table]:
        cells[row_index].append(text)
    table_rows = tuple(
        TableRow(
            tuple(codec.parse(text, row_line, is_test=True) for text in cells[index][: len(inputs)]),
            tuple(codec.parse(text, row_line) for text in cells[index][len(inputs) :]),
        )
        for index, row_line in rows[table_rows_table]
    )
    return TableStep(name, hit_policy, tuple(inputs), tuple(outputs), table_rows, line=line)
