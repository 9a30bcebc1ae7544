"""Response types that the clients return."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Self

from google.protobuf.message import Message
from google.protobuf.struct_pb2 import Value
from grpc import StatusCode

from rulewood_service.errors import KeyNotFoundError, ServiceError
from rulewood_service.v1 import models_pb2, prediction_pb2

_STATUS_CODES = {code.value[0]: code for code in StatusCode}


def _get_optional_field(message: Message, field: str) -> Any:
    """Return the value of an optional protobuf field, or None if it is unset."""
    return getattr(message, field) if message.HasField(field) else None


def _parse_value(message: Value) -> Any:
    """Convert a protobuf Value to None, a bool, a float, a str, a dict or a list."""
    match kind := message.WhichOneof("kind"):
        case None | "null_value":
            return None
        case "struct_value":
            return {
                name: _parse_value(member) for name, member in sorted(message.struct_value.fields.items())
            }
        case "list_value":
            return list(map(_parse_value, message.list_value.values))
    return getattr(message, kind)


@dataclass(frozen=True, slots=True)
class FiredRule:
    """A rule that matched the record.

    Attributes:
        id: The rule's ID within its model version.
        text: The rule's text.
    """

    id: int
    text: str


@dataclass(frozen=True, slots=True)
class Reason:
    """A reason for an adverse prediction or decision.

    Attributes:
        code: The reason code.
        text: The human-readable explanation.
        feature: The name of the feature that the reason refers to.
        contribution: The feature's contribution toward the adverse outcome. It is 0 only if a policy rule or
            the fallback made the decision.
    """

    code: str
    text: str
    feature: str
    contribution: float


@dataclass(frozen=True, slots=True)
class Prediction:
    """The result of scoring one record.

    Attributes:
        model: The model's name, without a version or an alias.
        version: The number of the version that scored the record.
        prediction: The most probable class, or None for a regression model or a flow.
        probabilities: The probability of each class, by label. Empty for a regression model.
        value: The predicted value of a regression model, otherwise None.
        score: The total points of a scorecard, otherwise None.
        decision: The policy's decision, or None if the version has no policy.
        decided_by: The band or policy rule that made the decision, or None if there is no policy.
        outputs: The values that the policy or flow sets, such as a credit limit. Each is None, a bool, a
            float, a str, a dict or a list. A date is YYYY-MM-DD text.
        suggested_change: New field values that would be approved. None unless `suggest_change` was requested
            and a change was found.
        rules: The rules that fired.
        reasons: The reasons for an adverse outcome, in descending order of contribution.
        warnings: Warnings about the record, such as a category that was not seen in training.
        request_id: The caller's ID for the request. Empty in the items of a batch, stream or lookup.
        decision_id: The ID in the decision log, or None if logging is disabled. Equality ignores it.
    """

    model: str
    version: int
    prediction: str | None
    probabilities: dict[str, float]
    value: float | None
    score: float | None
    decision: str | None
    decided_by: str | None
    outputs: dict[str, Any]
    suggested_change: dict[str, Any] | None
    rules: tuple[FiredRule, ...]
    reasons: tuple[Reason, ...]
    warnings: tuple[str, ...]
    request_id: str
    decision_id: str | None = field(compare=False)

    @classmethod
    def from_proto(cls, response: prediction_pb2.PredictResponse) -> Self:
        """Convert a `PredictResponse` message."""
        return cls(
            model=response.model,
            version=response.version,
            prediction=response.prediction or None,
            probabilities=dict(sorted(response.probabilities.items())),
            value=_get_optional_field(response, "value"),
            score=_get_optional_field(response, "score"),
            decision=response.decision or None,
            decided_by=response.decided_by or None,
            outputs={name: _parse_value(value) for name, value in response.outputs.items()},
            suggested_change=dict(response.suggested_change) or None,
            decision_id=response.decision_id or None,
            rules=tuple(FiredRule(rule.id, rule.text) for rule in response.rules),
            reasons=tuple(
                Reason(reason.code, reason.text, reason.feature, reason.contribution)
                for reason in response.reasons
            ),
            warnings=tuple(response.warnings),
            request_id=response.request_id,
        )


PredictionOrError = Prediction | ServiceError
"""The outcome of one record in a batch or stream: its prediction, or its error."""


def parse_outcome(outcome: prediction_pb2.Outcome) -> PredictionOrError:
    """Convert an `Outcome` message to a prediction or an error."""
    if outcome.HasField("answer"):
        return Prediction.from_proto(outcome.answer)
    return _parse_error(outcome.error)


def _parse_error(error: prediction_pb2.Error) -> ServiceError:
    """Convert an `Error` message to the `ServiceError` subclass for its status code."""
    return ServiceError.from_status(_STATUS_CODES.get(error.code, StatusCode.UNKNOWN), error.message)


@dataclass(frozen=True, slots=True)
class Offer:
    """One model's result for a customer in a lookup.

    Attributes:
        propensity: The probability of the positive class, or None if the model cannot be ranked.
        answer: The model's full prediction.
    """

    propensity: float | None
    answer: Prediction


OffersOrError = list[Offer] | ServiceError
"""The outcome of one key in a lookup: its offers in descending order of propensity, or its error."""


def parse_offers(customer: prediction_pb2.Customer) -> OffersOrError:
    """Convert a `Customer` message to its offers or its error. NOT_FOUND here refers to the key."""
    if not customer.HasField("error"):
        return [
            Offer(_get_optional_field(offer, "propensity"), Prediction.from_proto(offer.answer))
            for offer in customer.offers
        ]
    error = _parse_error(customer.error)
    return KeyNotFoundError(str(error)) if error.code is StatusCode.NOT_FOUND else error


@dataclass(frozen=True, slots=True)
class ModelVersion:
    """A summary of one stored model version.

    Attributes:
        name: The model's name.
        version: The version number.
        algorithm: The name of the algorithm that produced the model.
        size: A human-readable size, such as "12 rules".
        digest: The hash of the version's stored content.
        created_at: The time of publication.
        aliases: The aliases that point to this version, such as "live".
    """

    name: str
    version: int
    algorithm: str
    size: str
    digest: str
    created_at: datetime
    aliases: tuple[str, ...]

    @classmethod
    def from_proto(cls, message: models_pb2.ModelVersion) -> Self:
        """Convert a `ModelVersion` message."""
        created_at = datetime.fromisoformat(message.created_at)
        return cls(
            message.name,
            message.version,
            message.algorithm,
            message.size,
            message.digest,
            created_at,
            tuple(message.aliases),
        )


@dataclass(frozen=True, slots=True)
class Field:
    """An input or the target of a model.

    Attributes:
        name: The field's name.
        kind: "number", "category", "ordered", "date", "boolean" or "text".
        categories: The known categories of a category or an ordered field, otherwise empty.
        min: The declared minimum, or None. It is YYYY-MM-DD text for a date.
        max: The declared maximum, in the same form.
        optional: Whether only conditional models read it, so that it can be omitted where they are skipped.
    """

    name: str
    kind: str
    categories: tuple[str, ...]
    min: float | str | None = None
    max: float | str | None = None
    optional: bool = False

    @classmethod
    def from_proto(cls, field: models_pb2.Field) -> Self:
        """Convert a `Field` message."""
        bounds = _parse_value(field.min), _parse_value(field.max)
        return cls(field.name, field.kind, tuple(field.categories), *bounds, field.optional)


@dataclass(frozen=True, slots=True)
class Output:
    """An output that a policy or flow can set.

    Attributes:
        name: The key in `Prediction.outputs`, or in the object that contains it.
        kind: "number", "text", "boolean", "date", "object", "list", or "null" if it never has a value.
        members: The members of an object, otherwise empty.
    """

    name: str
    kind: str
    members: tuple["Output", ...] = ()

    @classmethod
    def from_proto(cls, output: models_pb2.Output) -> Self:
        """Convert an `Output` message."""
        return cls(output.name, output.kind, tuple(map(cls.from_proto, output.members)))


@dataclass(frozen=True, slots=True)
class ModelSchema:
    """The inputs, the target and the outputs of a model version.

    Attributes:
        model: The model's name.
        version: The version number.
        inputs: The fields that the version reads. A record must contain each one that is not optional.
        target: The field that the model predicts, or None for a flow.
        positive: The label of the positive class, or None if there is none.
        outputs: The outputs that the policy or flow can set.
    """

    model: str
    version: int
    inputs: tuple[Field, ...]
    target: Field | None
    positive: str | None
    outputs: tuple[Output, ...] = ()

    @classmethod
    def from_proto(cls, schema: models_pb2.GetSchemaResponse) -> Self:
        """Convert a `GetSchemaResponse` message."""
        inputs = tuple(map(Field.from_proto, schema.inputs))
        return cls(
            schema.model,
            schema.version,
            inputs,
            Field.from_proto(schema.target) if schema.HasField("target") else None,
            _get_optional_field(schema, "positive"),
            tuple(map(Output.from_proto, schema.outputs)),
        )


@dataclass(frozen=True, slots=True)
class Rule:
    """A rule and its training statistics. An optional attribute is None if it does not apply.

    Attributes:
        id: The rule's ID within its model version.
        text: The rule's text.
        probabilities: The probability of each class, by label.
        counts: The weighted count of matching training rows, by class label.
        rows: The weighted count of all matching training rows.
        prediction: The most probable class.
        value: The predicted value of a regression rule.
        points: The points that a scorecard rule adds.
        support: `rows` as a fraction of all training rows.
        confidence: The fraction of `rows` in the predicted class, or in the adverse class if the hit policy
            is `sum`.
        lift: `confidence` divided by that class's fraction of all training rows.
        table: The decision table that this is a row of. `id` is then the one-based row number.
        decision: The decision of a flow's IF or ELSE statement.
    """

    id: int
    text: str
    probabilities: dict[str, float]
    counts: dict[str, float]
    rows: float
    prediction: str | None
    value: float | None
    points: int | None
    support: float | None
    confidence: float | None
    lift: float | None
    table: str | None = None
    decision: str | None = None

    @classmethod
    def from_proto(cls, rule: models_pb2.Rule) -> Self:
        """Convert a `Rule` message."""
        optional_fields = (
            "prediction",
            "value",
            "points",
            "support",
            "confidence",
            "lift",
            "table",
            "decision",
        )
        optional_values = {field: _get_optional_field(rule, field) for field in optional_fields}
        return cls(
            rule.id, rule.text, dict(rule.probabilities), dict(rule.counts), rule.rows, **optional_values
        )
