"""The `Lookup` call: reads customer rows by key, scores them with each model and ranks the results."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

from rulewood.core.nested_records import ABSENT, get_nested_value
from rulewood.core.result import Answer
from rulewood.errors import FieldError, truncate_repr
from rulewood_service.errors import (
    InvalidRequestError,
    KeyNotFoundError,
    OverloadedError,
    PreconditionError,
    ServiceError,
)
from rulewood_service.runtime.limits import ConcurrencyLimiter, check_request_id
from rulewood_service.runtime.prediction_service import (
    LoggedPrediction,
    ModelRoute,
    PredictionService,
    Record,
)
from rulewood_service.runtime.served_model import ServedModel
from rulewood_store.decision_log.entries import MAX_SUBJECT_ID_LENGTH, LoggedOffer

_MAX_REPEATED_TEXT_RATIO = 4
"""The limit for the text of `fields` times the number of answers, as a multiple of `message_bytes`."""


class ScoredOffer(NamedTuple):
    """One model's prediction for a customer. `propensity` is None if the model cannot be ranked."""

    served_model: ServedModel
    logged_prediction: LoggedPrediction
    propensity: float | None


class LookupService:
    """The transport-independent implementation of `Lookup`."""

    def __init__(self, service: PredictionService) -> None:
        self._service = service
        self.limiter = ConcurrencyLimiter("lookups", service.limits.slow_calls)
        """A transport holds a permit of this limiter for the entire call."""

    def rank_offers(
        self,
        models: Sequence[str],
        keys: Sequence[str],
        fields: Record,
        request_id: str,
        reasons: bool | None,
    ) -> dict[str, list[ScoredOffer] | ServiceError]:
        """Return each key's offers in descending order of propensity, or its error.

        A key is scored by every model or by none, because a partial ranking could omit the best offer. An
        offer whose policy excludes the customer is omitted. `fields` overrides the stored values.

        Raises:
            ServiceError: If the entire call fails: it exceeds a limit, the models cannot be ranked, or the
                customer table is not configured or is unavailable.
        """
        if not (customer_reader := self._service.customer_reader):
            raise PreconditionError("This server has no customer table: its customers option is not set.")
        check_request_id(request_id)
        self._check_size(models, keys, fields)
        routes = self._resolve_routes(list(dict.fromkeys(models)), keys)
        served_models = {
            served_model
            for key_routes in routes.values()
            for route in key_routes
            for served_model in route
            if served_model
        }
        columns = {feature.name for served_model in served_models for feature in served_model.model.inputs}
        # A nested value overrides the column that has its dotted name.
        dotted_names = {name for served_model in served_models for name in served_model.dotted_fields}
        nested_values = ((name, get_nested_value(fields, name)) for name in dotted_names)
        fields = {**fields, **{name: value for name, value in nested_values if value is not ABSENT}}
        rows_by_key = customer_reader.read_rows(list(routes), sorted(columns.difference(fields)))

        with self._service.batch_limiter if len(routes) > 1 else nullcontext():
            outcomes: dict[str, list[ScoredOffer] | ServiceError] = {}
            records = {}
            for key, rows in rows_by_key.items():
                try:
                    records[key] = _build_record(key, rows, fields, routes[key])
                except ServiceError as error:
                    outcomes[key] = error
            return outcomes | self._score_records(records, routes, request_id, reasons)

    def _check_size(self, models: Sequence[str], keys: Sequence[str], fields: Record) -> None:
        """Raise a ServiceError if `models` or `keys` is empty, or if the lookup exceeds a limit."""
        limits = self._service.limits
        if not (models and keys):
            raise InvalidRequestError("A lookup needs at least one key and one model.")
        text_length = _count_characters(fields)
        for unit, size, limit in (
            ("keys", len(keys), limits.lookup_keys),
            ("models", len(models), limits.lookup_models),
            ("answers", len(keys) * len(models), limits.batch_records),
            ("characters in a key", max(map(len, keys)), MAX_SUBJECT_ID_LENGTH),
            (
                "characters in `fields`, counted once for each answer",
                text_length * len(keys) * len(models),
                _MAX_REPEATED_TEXT_RATIO * limits.message_bytes,
            ),
        ):
            if size > limit:
                raise OverloadedError(f"The lookup has {size:,} {unit}, and the limit is {limit:,}.")

    def _resolve_routes(self, models: Sequence[str], keys: Sequence[str]) -> dict[str, list[ModelRoute]]:
        """Return each key's route for each of `models`, using the key as the routing key.

        With several models, an unrankable champion is an error, and an unrankable challenger is replaced by
        its champion.
        """
        routes: dict[str, list[ModelRoute]] = {key: [] for key in keys}
        is_ranking = len(models) > 1
        for reference in models:
            champion = self._service.get_served_model(reference)
            if is_ranking and champion.ranking_error:
                raise PreconditionError(
                    f"{champion.name}@{champion.version} cannot be ranked with other models, "
                    f"as {champion.ranking_error}. Look it up alone."
                )
            for key, key_routes in routes.items():
                route = self._service.resolve_route(reference, key)
                key_routes.append(
                    ModelRoute(champion) if is_ranking and route.served_model.ranking_error else route
                )
        return routes

    def _score_records(
        self,
        records: dict[str, Record],
        routes: dict[str, list[ModelRoute]],
        request_id: str,
        reasons: bool | None,
    ) -> dict[str, list[ScoredOffer]]:
        """Score, rank and log each record once per distinct route, batching the records that share one."""
        keys_by_route: defaultdict[ModelRoute, list[str]] = defaultdict(list)
        for key in records:
            for route in dict.fromkeys(routes[key]):
                keys_by_route[route].append(key)
        answers, propensities = {}, {}
        for route, keys in keys_by_route.items():
            served_model = route.served_model
            batch = self._service.score_valid_records(served_model, [records[key] for key in keys], reasons)
            for key, answer in zip(keys, batch, strict=True):
                answers[key, route], propensities[key, route] = answer, _get_propensity(served_model, answer)
        rankings: dict[str, list[ModelRoute]] = {}
        for key, record in records.items():
            eligible_routes = [
                route
                for route in routes[key]
                if not route.served_model.is_excluded(record, answers[key, route].policy_decision)
            ]
            rankings[key] = sorted(eligible_routes, key=lambda route: -(propensities[key, route] or 0))
        key_digests = {key: hashlib.blake2b(key.encode(), digest_size=16).digest() for key in records}
        offers = {}
        for route, keys in keys_by_route.items():
            logged_offers = [
                LoggedOffer(
                    key_digests[key],
                    rankings[key].index(route) + 1 if route in rankings[key] else None,
                    len(rankings[key]),
                    propensities[key, route],
                )
                for key in keys
            ]
            predictions = self._service.record_answers(
                route,
                [records[key] for key in keys],
                [answers[key, route] for key in keys],
                request_id,
                logged_offers,
                keys,
            )
            if excluded_count := sum(offer.rank is None for offer in logged_offers):
                route.served_model.counters.add_excluded_offers(excluded_count)
            for key, prediction in zip(keys, predictions, strict=True):
                offers[key, route] = ScoredOffer(route.served_model, prediction, propensities[key, route])
        return {key: [offers[key, route] for route in ranking] for key, ranking in rankings.items()}


def _count_characters(fields: Record) -> int:
    """Return the total length of the text in `fields`, at any depth."""
    return sum(
        len(value) if isinstance(value, str) else _count_characters(value)
        for value in fields.values()
        if isinstance(value, str | dict)
    )


def _build_record(
    key: str, rows: Sequence[Record] | None, fields: Record, routes: Sequence[ModelRoute]
) -> Record:
    """Merge the key's single row with `fields`, and validate the record for every route.

    Validating first ensures that no decision is logged for a key that then fails.
    """
    if rows is None:
        raise PreconditionError(
            f"The customer database failed to compute the row of the key {truncate_repr(key)}, "
            "as when a view cannot cast one of its values."
        )
    if not rows:
        raise KeyNotFoundError(f"No customer has the key {truncate_repr(key)}.")
    if len(rows) > 1:
        raise PreconditionError(f"More than one customer has the key {truncate_repr(key)}.")
    record = {**rows[0], **fields}
    for served_model, _ in routes:
        if served_model.has_dmn_nulls:
            record = served_model.flatten_record(record)
        try:
            if served_model.optional_fields and not served_model.optional_fields.issubset(record):
                served_model.model.predict_one(record, reasons=False)  # Only scoring shows which are read.
            else:
                served_model.encoder.encode(record)
        except FieldError:
            raise _create_field_error(served_model, record, fields) from None
    return record


def _create_field_error(served_model: ServedModel, record: Record, fields: Record) -> ServiceError:
    """Return the error for the first absent or invalid field. It quotes only values that the caller sent."""
    model, optional_fields = served_model.model, served_model.optional_fields
    features = (*(model.active_derivation.fields if model.active_derivation else ()), *model.input_features)
    for feature in sorted(
        features, key=lambda feature: feature.name in optional_fields and feature.name not in record
    ):
        if (name := feature.name) not in served_model.input_names:
            continue
        if name not in record:
            return InvalidRequestError(
                f"{served_model.name} needs {name!r}, which is in neither the customer table nor the request."
            )
        try:
            feature.encode(record[name])
        except ValueError as error:
            if name in fields:
                return InvalidRequestError(f"Field {name!r}: {error}.")
            hint = (
                " It must be a number in the training notation."
                if feature.is_numeric and not feature.bounds
                else ""
            )
            return PreconditionError(
                f"{served_model.name} cannot read this customer's stored {name!r}.{hint}"
            )
    return PreconditionError(f"{served_model.name} cannot read this customer's row.")


def _get_propensity(served_model: ServedModel, answer: Answer) -> float | None:
    """Return the positive-class probability of `answer`, or None if the model cannot be ranked."""
    return (
        None if served_model.ranking_error else answer.probabilities[str(served_model.model.schema.positive)]
    )
