"""Typed gRPC clients for the model server. Each has its own connection, which concurrent calls share."""

from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self, Unpack

import grpc

from rulewood_service.client import calls
from rulewood_service.client.calls import (
    BatchOptions,
    LookupOptions,
    Record,
    RecordOptions,
    ResponseT,
    RpcCall,
    translate_rpc_errors,
)
from rulewood_service.client.channel_options import ChannelOptions, merge_channel_options
from rulewood_service.client.responses import (
    ModelSchema,
    ModelVersion,
    Offer,
    OffersOrError,
    Prediction,
    PredictionOrError,
    Rule,
)
from rulewood_service.client.trace_context import add_trace_context

_DEFAULT_ADDRESS = "127.0.0.1:50051"
_CALL_TIMEOUT_SECONDS, _STREAM_TIMEOUT_SECONDS = 10.0, 3600.0


@dataclass(frozen=True)
class Tls:
    """Client TLS settings, as paths of PEM files.

    Attributes:
        ca: The CA certificates that verify the server. If None, the default public CAs are trusted.
        cert: The client's certificate chain, for mutual TLS.
        key: The private key of `cert`.
    """

    ca: str | Path | None = None
    cert: str | Path | None = None
    key: str | Path | None = None

    def load_credentials(self) -> grpc.ChannelCredentials:
        """Read the PEM files and return gRPC channel credentials.

        Raises:
            OSError: If a file cannot be read.
        """
        ca, key, cert = (Path(path).read_bytes() if path else None for path in (self.ca, self.key, self.cert))
        return grpc.ssl_channel_credentials(ca, key, cert)


def _build_auth_metadata(token: str | None) -> tuple[tuple[str, str], ...] | None:
    """Return the gRPC metadata that carries `token`, or None if there is no token."""
    return (("authorization", f"Bearer {token}"),) if token else None


class Client:
    """A synchronous, thread-safe gRPC client for the model server.

    It connects on the first call. A failed call raises a `ServiceError`. As a context manager, it closes its
    channel on exit.

    Args:
        address: The server's gRPC address, as `host:port`.
        timeout: The deadline for each call, in seconds. `predict_stream` has a separate one.
        token: The bearer token to send with each call.
        tls: The TLS settings. If None, the connection is unencrypted.
        channel_options: gRPC channel arguments that override the defaults, as a mapping or as pairs.
    """

    def __init__(
        self,
        address: str = _DEFAULT_ADDRESS,
        timeout: float = _CALL_TIMEOUT_SECONDS,
        *,
        token: str | None = None,
        tls: Tls | None = None,
        channel_options: ChannelOptions = (),
    ) -> None:
        self._timeout, self._metadata = timeout, _build_auth_metadata(token)
        options = merge_channel_options(channel_options)
        self._channel = (
            grpc.secure_channel(address, tls.load_credentials(), options)
            if tls
            else grpc.insecure_channel(address, options)
        )
        self._get_unary_method = cache(self._channel.unary_unary)

    def predict(self, model: str, record: Record, **options: Unpack[RecordOptions]) -> Prediction:
        """Score one record.

        Args:
            model: The model reference: `credit` (the live version), `credit@3` or `credit@ALIAS`.
            record: The input values by field name. None is a missing value. Unused fields are ignored.
                A dotted name also reads a nested mapping. A date is a `datetime.date` or YYYY-MM-DD text.
            **options: `request_id` is echoed in the response and stored in the decision log. `routing_key`
                pins a customer to the champion or the challenger, and defaults to `request_id`. `reasons`
                turns reason codes on or off; by default an adverse prediction has them if they are cheap to
                compute. `suggest_change` requests the smallest input change that reaches approval.
                `subject_id` names the person, by whom the decision log is searched and erased.

        Returns:
            The prediction, with the decision if the version has a policy.

        Raises:
            InvalidRequestError: If a required field is absent or has an invalid value.
            ModelNotFoundError: If the model, version or alias does not exist.
            ServiceError: If the call fails for another reason.
        """
        return self._send_call(calls.build_predict_call(model, record, options))

    def predict_batch(
        self, model: str, records: Iterable[Record], **options: Unpack[BatchOptions]
    ) -> list[PredictionOrError]:
        """Score several records in one call, all with the same model version.

        Args:
            model: The model reference, as in `predict`.
            records: The records, each a mapping from field name to value.
            **options: `request_id`, `routing_key`, `reasons` and `subject_id`, as in `predict`.
                `subject_ids` gives one subject ID for each record instead.

        Returns:
            One item per record, in order: a `Prediction`, or a `ServiceError` if the record is invalid.

        Raises:
            ModelNotFoundError: If the model, version or alias does not exist.
            OverloadedError: If the batch exceeds a server limit, such as `batch_records`.
            ServiceError: If the call fails for another reason.
        """
        return self._send_call(calls.build_predict_batch_call(model, records, options))

    def predict_stream(
        self,
        model: str,
        records: Iterable[Record],
        *,
        timeout: float | None = _STREAM_TIMEOUT_SECONDS,
        subject_id: str = "",
        subject_ids: Iterable[str] | None = None,
    ) -> Iterator[PredictionOrError]:
        """Score records over a bidirectional stream.

        An exception raised while reading or serializing `records` ends the stream, and is re-raised after the
        outcomes of the earlier records.

        Args:
            model: The model reference, as in `predict`.
            records: The records, which are consumed lazily.
            timeout: The deadline for the entire stream, in seconds, or None for no deadline.
            subject_id: The subject of every record, as in `predict`.
            subject_ids: One subject ID for each record, instead of `subject_id`. It is consumed lazily.

        Yields:
            One item per record, in order, as it arrives: a `Prediction`, or a `ServiceError` if that record
            failed.

        Raises:
            ServiceError: If the stream itself fails.
        """
        errors: list[Exception] = []
        subjects = calls.iter_stream_subject_ids(subject_id, subject_ids)

        def iter_requests() -> Iterator[bytes]:
            try:
                yield from (
                    calls.serialize_stream_request(model, record, next(subjects)) for record in records
                )
            except Exception as error:  # grpcio would swallow it on its request thread.
                errors.append(error)

        method: grpc.StreamStreamMultiCallable[bytes, bytes]
        method = self._channel.stream_stream(calls.PREDICT_STREAM_METHOD)
        responses = method(iter_requests(), timeout=timeout, metadata=add_trace_context(self._metadata))
        try:
            with translate_rpc_errors():
                yield from map(calls.parse_stream_outcome, responses)
        finally:
            responses.cancel()
        if errors:
            raise errors[0]

    def lookup(
        self,
        models: str | Iterable[str],
        key: str,
        fields: Record | None = None,
        **options: Unpack[LookupOptions],
    ) -> list[Offer]:
        """Score one customer's stored row with each model, and rank the results.

        Args:
            models: One model reference or several. To be ranked, each of several must have a positive class
                and probabilities at the true base rate.
            key: The customer's key, which must equal a stored key exactly. It is also the routing key.
            fields: Values that override the stored ones.
            **options: `request_id` and `reasons`, as in `predict`.

        Returns:
            One `Offer` per model whose policy does not exclude the customer, by descending propensity.

        Raises:
            KeyNotFoundError: If no customer has `key`.
            InvalidRequestError: If `key` is not a string, a value in `fields` is invalid, or a required field
                is absent.
            PreconditionError: If the server has no customer table, the models cannot be ranked, or the stored
                row is duplicated or invalid.
            ServiceError: If the call fails for another reason.
        """
        return self._send_call(calls.build_lookup_call(models, key, fields, options))

    def lookup_many(
        self,
        models: str | Iterable[str],
        keys: Iterable[str],
        fields: Record | None = None,
        **options: Unpack[LookupOptions],
    ) -> list[OffersOrError]:
        """Run `lookup` for several customers in one call.

        Args:
            models: One model reference or several, as in `lookup`.
            keys: The customers' keys, as strings.
            fields: Values that override the stored ones, for every key.
            **options: `request_id` and `reasons`, as in `predict`.

        Returns:
            One item per key, in order: its ranked offers, or a `ServiceError` if that key failed.

        Raises:
            InvalidRequestError: If `keys` is empty or is not an iterable of strings.
            OverloadedError: If the call exceeds a server limit, such as `lookup_keys`.
            ServiceError: If the call fails for another reason.
        """
        return self._send_call(calls.build_lookup_many_call(models, keys, fields, options))

    def models(self) -> list[ModelVersion]:
        """List the model versions in the store.

        Returns:
            Every version of each model that the token may access.

        Raises:
            ServiceError: If the call fails.
        """
        return self._send_call(calls.build_list_models_call())

    def schema(self, model: str) -> ModelSchema:
        """Fetch the schema of a model version.

        Args:
            model: The model reference, as in `predict`.

        Returns:
            The version's input fields, target, positive class and outputs.

        Raises:
            ModelNotFoundError: If the model, version or alias does not exist.
            ServiceError: If the call fails for another reason.
        """
        return self._send_call(calls.build_get_schema_call(model))

    def rules(self, model: str) -> list[Rule]:
        """Fetch the rules of a model version.

        Args:
            model: The model reference, as in `predict`.

        Returns:
            The rules, with their training statistics. For a flow, its table rows and then its rules.

        Raises:
            ModelNotFoundError: If the model, version or alias does not exist.
            PreconditionError: If the model has no rules.
            ServiceError: If the call fails for another reason.
        """
        return self._send_call(calls.build_list_rules_call(model))

    def close(self) -> None:
        """Close the gRPC channel, which cancels any calls in flight."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send_call(self, call: RpcCall[ResponseT]) -> ResponseT:
        """Send a unary call and return its parsed response."""
        with translate_rpc_errors():
            return call.parse_response(
                self._get_unary_method(call.method)(
                    call.request, timeout=self._timeout, metadata=add_trace_context(self._metadata)
                )
            )


class AsyncClient:
    """The asyncio version of `Client`. Create it inside the event loop that will use it.

    A failed call raises a `ServiceError`. As an async context manager, it closes its channel on exit.

    Args:
        address: The server's gRPC address, as `host:port`.
        timeout: The deadline for each call, in seconds. `predict_stream` has a separate one.
        token: The bearer token to send with each call.
        tls: The TLS settings. If None, the connection is unencrypted.
        channel_options: gRPC channel arguments that override the defaults, as a mapping or as pairs.
    """

    def __init__(
        self,
        address: str = _DEFAULT_ADDRESS,
        timeout: float = _CALL_TIMEOUT_SECONDS,
        *,
        token: str | None = None,
        tls: Tls | None = None,
        channel_options: ChannelOptions = (),
    ) -> None:
        self._timeout, self._metadata = timeout, _build_auth_metadata(token)
        options = merge_channel_options(channel_options)
        self._channel = (
            grpc.aio.secure_channel(address, tls.load_credentials(), options)
            if tls
            else grpc.aio.insecure_channel(address, options)
        )
        self._get_unary_method = cache(self._channel.unary_unary)

    async def predict(self, model: str, record: Record, **options: Unpack[RecordOptions]) -> Prediction:
        """Score one record.

        Args:
            model: The model reference: `credit` (the live version), `credit@3` or `credit@ALIAS`.
            record: The input values by field name. None is a missing value. Unused fields are ignored.
                A dotted name also reads a nested mapping. A date is a `datetime.date` or YYYY-MM-DD text.
            **options: `request_id` is echoed in the response and stored in the decision log. `routing_key`
                pins a customer to the champion or the challenger, and defaults to `request_id`. `reasons`
                turns reason codes on or off; by default an adverse prediction has them if they are cheap to
                compute. `suggest_change` requests the smallest input change that reaches approval.
                `subject_id` names the person, by whom the decision log is searched and erased.

        Returns:
            The prediction, with the decision if the version has a policy.

        Raises:
            InvalidRequestError: If a required field is absent or has an invalid value.
            ModelNotFoundError: If the model, version or alias does not exist.
            ServiceError: If the call fails for another reason.
        """
        return await self._send_call(calls.build_predict_call(model, record, options))

    async def predict_batch(
        self, model: str, records: Iterable[Record], **options: Unpack[BatchOptions]
    ) -> list[PredictionOrError]:
        """Score several records in one call, all with the same model version.

        Args:
            model: The model reference, as in `predict`.
            records: The records, each a mapping from field name to value.
            **options: `request_id`, `routing_key`, `reasons` and `subject_id`, as in `predict`.
                `subject_ids` gives one subject ID for each record instead.

        Returns:
            One item per record, in order: a `Prediction`, or a `ServiceError` if the record is invalid.

        Raises:
            ModelNotFoundError: If the model, version or alias does not exist.
            OverloadedError: If the batch exceeds a server limit, such as `batch_records`.
            ServiceError: If the call fails for another reason.
        """
        return await self._send_call(calls.build_predict_batch_call(model, records, options))

    async def predict_stream(
        self,
        model: str,
        records: Iterable[Record] | AsyncIterable[Record],
        *,
        timeout: float | None = _STREAM_TIMEOUT_SECONDS,
        subject_id: str = "",
        subject_ids: Iterable[str] | None = None,
    ) -> AsyncIterator[PredictionOrError]:
        """Score records over a bidirectional stream.

        An exception raised while reading or serializing `records` ends the stream, and is re-raised after the
        outcomes of the earlier records.

        Args:
            model: The model reference, as in `predict`.
            records: An iterable or async iterable of records, which is consumed lazily.
            timeout: The deadline for the entire stream, in seconds, or None for no deadline.
            subject_id: The subject of every record, as in `predict`.
            subject_ids: One subject ID for each record, instead of `subject_id`. It is consumed lazily.

        Yields:
            One item per record, in order, as it arrives: a `Prediction`, or a `ServiceError` if that record
            failed.

        Raises:
            ServiceError: If the stream itself fails.
        """
        errors: list[Exception] = []
        subjects = calls.iter_stream_subject_ids(subject_id, subject_ids)

        async def iter_requests() -> AsyncIterator[bytes]:
            try:
                if isinstance(records, AsyncIterable):
                    async for record in records:
                        yield calls.serialize_stream_request(model, record, next(subjects))
                else:
                    for record in records:
                        yield calls.serialize_stream_request(model, record, next(subjects))
            except Exception as error:  # grpcio would convert it to a cancellation.
                errors.append(error)

        method: grpc.aio.StreamStreamMultiCallable[bytes, bytes]
        method = self._channel.stream_stream(calls.PREDICT_STREAM_METHOD)
        responses = method(iter_requests(), timeout=timeout, metadata=add_trace_context(self._metadata))
        try:
            with translate_rpc_errors():
                async for response in responses:
                    yield calls.parse_stream_outcome(response)
        finally:
            responses.cancel()
        if errors:
            raise errors[0]

    async def lookup(
        self,
        models: str | Iterable[str],
        key: str,
        fields: Record | None = None,
        **options: Unpack[LookupOptions],
    ) -> list[Offer]:
        """Score one customer's stored row with each model, and rank the results.

        Args:
            models: One model reference or several. To be ranked, each of several must have a positive class
                and probabilities at the true base rate.
            key: The customer's key, which must equal a stored key exactly. It is also the routing key.
            fields: Values that override the stored ones.
            **options: `request_id` and `reasons`, as in `predict`.

        Returns:
            One `Offer` per model whose policy does not exclude the customer, by descending propensity.

        Raises:
            KeyNotFoundError: If no customer has `key`.
            InvalidRequestError: If `key` is not a string, a value in `fields` is invalid, or a required field
                is absent.
            PreconditionError: If the server has no customer table, the models cannot be ranked, or the stored
                row is duplicated or invalid.
            ServiceError: If the call fails for another reason.
        """
        return await self._send_call(calls.build_lookup_call(models, key, fields, options))

    async def lookup_many(
        self,
        models: str | Iterable[str],
        keys: Iterable[str],
        fields: Record | None = None,
        **options: Unpack[LookupOptions],
    ) -> list[OffersOrError]:
        """Run `lookup` for several customers in one call.

        Args:
            models: One model reference or several, as in `lookup`.
            keys: The customers' keys, as strings.
            fields: Values that override the stored ones, for every key.
            **options: `request_id` and `reasons`, as in `predict`.

        Returns:
            One item per key, in order: its ranked offers, or a `ServiceError` if that key failed.

        Raises:
            InvalidRequestError: If `keys` is empty or is not an iterable of strings.
            OverloadedError: If the call exceeds a server limit, such as `lookup_keys`.
            ServiceError: If the call fails for another reason.
        """
        return await self._send_call(calls.build_lookup_many_call(models, keys, fields, options))

    async def models(self) -> list[ModelVersion]:
        """List the model versions in the store.

        Returns:
            Every version of each model that the token may access.

        Raises:
            ServiceError: If the call fails.
        """
        return await self._send_call(calls.build_list_models_call())

    async def schema(self, model: str) -> ModelSchema:
        """Fetch the schema of a model version.

        Args:
            model: The model reference, as in `predict`.

        Returns:
            The version's input fields, target, positive class and outputs.

        Raises:
            ModelNotFoundError: If the model, version or alias does not exist.
            ServiceError: If the call fails for another reason.
        """
        return await self._send_call(calls.build_get_schema_call(model))

    async def rules(self, model: str) -> list[Rule]:
        """Fetch the rules of a model version.

        Args:
            model: The model reference, as in `predict`.

        Returns:
            The rules, with their training statistics. For a flow, its table rows and then its rules.

        Raises:
            ModelNotFoundError: If the model, version or alias does not exist.
            PreconditionError: If the model has no rules.
            ServiceError: If the call fails for another reason.
        """
        return await self._send_call(calls.build_list_rules_call(model))

    async def close(self) -> None:
        """Close the gRPC channel, which cancels any calls in flight."""
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _send_call(self, call: RpcCall[ResponseT]) -> ResponseT:
        """Send a unary call and return its parsed response."""
        with translate_rpc_errors():
            return call.parse_response(
                await self._get_unary_method(call.method)(
                    call.request, timeout=self._timeout, metadata=add_trace_context(self._metadata)
                )
            )
