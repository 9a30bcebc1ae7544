"""The row mapping for a version's policy, and for the background distribution of its reason codes."""

import json
from dataclasses import replace

from sqlalchemy import Column

from rulewood.exchange.codec.conditions import StoredCondition
from rulewood.exchange.codec.policy import StoredPolicySettings
from rulewood.explain.background import BackgroundDistribution
from rulewood.model import Model
from rulewood.policy.definition import Policy, PolicyClause
from rulewood_store.database.column_types import NAME_TYPE, TEXT_TYPE
from rulewood_store.serialization.background import StoredBackground
from rulewood_store.serialization.text import from_json, to_json
from rulewood_store.serialization.version_rows import RowsByTable, content_table

policies_table = content_table(
    "rulewood_policies",
    ["policy"],
    Column("text", TEXT_TYPE, nullable=False),
    Column("settings", TEXT_TYPE, nullable=False),
)
clauses_table = content_table(
    "rulewood_policy_clauses",
    ["clause"],
    Column("kind", NAME_TYPE, nullable=False),
    Column("decision", TEXT_TYPE, nullable=False),
    Column("conditions", TEXT_TYPE, nullable=False),
    Column("outputs", TEXT_TYPE, nullable=False),
)
backgrounds_table = content_table(
    "rulewood_backgrounds", ["background"], Column("marginals", TEXT_TYPE, nullable=False)
)


def to_rows(model: Model) -> RowsByTable:
    """Serialize the model's policy and background distribution, if it has them."""
    rows: RowsByTable = {}
    if model.background:
        rows[backgrounds_table] = [(0, to_json(StoredBackground.from_background(model.background)))]
    if policy := model.policy:
        # The fields of a computed policy are rows of `flows.fields_table`.
        settings = StoredPolicySettings.from_policy(
            replace(policy, fields=()) if policy.is_computed else policy
        )
        rows[policies_table] = [(0, policy.source, to_json(settings))]
        clauses = [
            *(("rule", clause) for clause in policy.rules),
            *(("band", clause) for clause in policy.bands),
        ]
        rows[clauses_table] = [
            (index, kind, clause.decision, _serialize_conditions(clause), to_json(dict(clause.outputs)))
            for index, (kind, clause) in enumerate(clauses)
        ]
    return rows


def decode_policy(rows: RowsByTable) -> Policy | None:
    """Deserialize the policy without its flow rows, or return None if the version has none."""
    for _, source, settings in rows[policies_table]:
        rules, bands = (
            tuple(_decode_clause(*row[2:]) for row in rows[clauses_table] if row[1] == kind)
            for kind in ("rule", "band")
        )
        return from_json(settings, StoredPolicySettings).build_policy(source, rules, bands)
    return None


def decode_background(rows: RowsByTable) -> BackgroundDistribution | None:
    """Deserialize the background distribution, or return None if the version has none."""
    for _, marginals in rows[backgrounds_table]:
        return from_json(marginals, StoredBackground).to_background()
    return None


def _decode_clause(decision: str, conditions_json: str, outputs_json: str) -> PolicyClause:
    """Deserialize one policy rule or band."""
    conditions = tuple(
        condition.to_condition() for condition in from_json(conditions_json, list[StoredCondition])
    )
    return PolicyClause(conditions, decision, tuple(json.loads(outputs_json).items()))


def _serialize_conditions(clause: PolicyClause) -> str:
    """Serialize a clause's conditions as a JSON array."""
    return to_json(list(map(StoredCondition.from_condition, clause.conditions)))
