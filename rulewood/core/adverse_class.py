"""Inference of the adverse class: the unfavorable outcome, such as a default."""

from rulewood.core.schema import Schema
from rulewood.errors import OptionError, format_list

_ADVERSE_LABELS = frozenset(
    {"bad", "default", "defaulted", "charged off", "delinquent", "fraud", "坏", "壞", "违约", "違約", "逾期"}
)


def infer_adverse_class(schema: Schema) -> str | None:
    """Return the only adverse class, or None if it is unknown or there are several.

    It is the other class of a favorable `schema.positive`, else `schema.positive`, else the only label of a
    binary target that is a known adverse word.
    """
    if schema.favorable is not None:
        other_labels = [label for label in schema.labels if label != schema.favorable]
        return other_labels[0] if len(other_labels) == 1 else None
    if schema.positive is not None or len(schema.labels) != 2:
        return schema.positive
    matches = [label for label in schema.labels if label.casefold() in _ADVERSE_LABELS]
    return matches[0] if len(matches) == 1 else None


def require_adverse_class(schema: Schema) -> str:
    """Return the adverse class, or raise OptionError if the target is numeric or the class is unknown."""
    if not schema.labels:
        raise OptionError(
            "A cut-off needs classes. For a number, write bands such as BAND value < 100 THEN approve."
        )
    if (adverse := infer_adverse_class(schema)) is None:
        raise OptionError(
            f"The labels {format_list(schema.labels)} do not say which is the bad outcome. Set `positive` "
            "or `favorable`, or in rule text write 'WITH positive = LABEL' on the TARGET line."
        )
    return adverse
