"""The MessagePack format of a log entry. The journal and the database store identical bytes."""

import hashlib
from collections.abc import Mapping
from enum import IntEnum
from typing import Any, Generic, NamedTuple, Self, TypeAlias, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from rulewood.core.result import Answer, Reason, ScoringResult
from rulewood.core.schema import Feature
from rulewood.errors import format_list
from rulewood.model import Model
from rulewood_store.errors import StoreError

_Body = TypeVar("_Body")

INITIAL_CHAIN_HASH = bytes(32)
MAX_REQUEST_ID_LENGTH = 512
"""The maximum number of characters in a request id. An export repeats the id in every row of a batch."""
MAX_SUBJECT_ID_LENGTH = 512
"""The maximum number of characters in a subject id."""

# A payload is a MessagePack array, so its first byte gives the number of `LogEntry` fields that it has.
UNSALTED_PREFIX = b"\x98"
"""The first byte of an entry of release 0.1.0, which ends with `body`."""
PARTLY_ERASED_PREFIX = b"\x9c"
"""The first byte of an entry that has `erased_rows`."""

SubjectIds: TypeAlias = str | list[str]
"""The subject id of a whole entry, or one for each row. An empty id means no subject."""


class EntryKind(IntEnum):
    """The type of a log entry's body."""

    RECORD = 0
    """The body is a `LoggedRecord`."""
    RECORDS = 1
    """The body is a list of `LoggedRecord`."""
    COLUMNS = 2
    """The body is a `LoggedColumns`."""
    DISAGREEMENT = 3
    """The body is a `ShadowDisagreement`, and the entry's version is the shadow version."""
    ERASED = 4
    """A tombstone of an erased entry. The body is its subject keys and its content digest."""
    EXPIRED = 5
    """A tombstone of an entry that was pruned from the middle of a chain. The body is its entry digest."""


class LoggedAnswer(msgspec.Struct, array_like=True, gc=False):
    """The logged form of an `Answer`. It is encoded as an array, so the field order must not change."""

    prediction: str | None
    probabilities: tuple[tuple[str, float], ...]
    value: float | None
    score: float | None
    rule_ids: list[int]
    decision: str | None
    decided_by: str | None
    outputs: tuple[tuple[str, float | str | bool | list[Any] | dict[str, Any] | None], ...]
    reasons: tuple[Reason, ...]

    @classmethod
    def from_answer(cls, answer: Answer) -> Self:
        """Convert an answer, replacing its fired rules with their ids."""
        decision, decided_by, outputs = (
            answer.policy_decision[:3] if answer.policy_decision else (None, None, ())
        )
        rule_ids = [rule.id for rule in answer.rules]
        logged_outputs = outputs if answer.computed_outputs is None else answer.computed_outputs
        return cls(*answer[:4], rule_ids, decision, decided_by, logged_outputs, answer.reasons)


class LoggedOffer(msgspec.Struct, array_like=True, gc=False):
    """The position of an answer among one customer's offers in a lookup."""

    key_digest: bytes
    """A digest of the lookup key, which distinguishes customers whose fields are equal."""
    rank: int | None
    offer_count: int
    propensity: float | None


class LoggedRecord(msgspec.Struct, array_like=True, gc=False):
    """One request record and the answer that it received."""

    fields: Mapping[str, Any]
    outcome: LoggedAnswer
    suggested_change: dict[str, float | str] | None = None
    offer: LoggedOffer | None = None


class SerializedArray(msgspec.Struct, array_like=True):
    """A NumPy array as raw bytes, optionally dictionary-encoded."""

    dtype: str
    shape: tuple[int, ...]
    data: memoryview
    dictionary: list[Any] | None = None
    """If not None, the array's elements are indexes into this list."""

    def to_numpy(self) -> NDArray[Any]:
        """Return a zero-copy view of `data`."""
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)

    def get_values(self, rows: list[int]) -> list[Any]:
        """Return the elements at the indexes `rows` as Python values, decoded with `dictionary` if set."""
        elements: list[Any] = self.to_numpy()[rows].tolist()
        return elements if self.dictionary is None else [self.dictionary[index] for index in elements]


class LoggedColumns(msgspec.Struct, array_like=True):
    """A tensor request and its result. Reason codes are omitted, as they can be recomputed from `fields`."""

    fields: dict[str, SerializedArray]
    result: dict[str, SerializedArray]
    """The result columns, under the keys of `get_result_columns`."""
    are_reasons_requested: bool = False
    """Whether the caller received reason codes for every row, and not only for adverse decisions."""
    outputs: dict[str, SerializedArray] | None = None
    """The computed outputs by name: numbers with NaN for null, and any other type dictionary-encoded."""

    def to_result(self) -> ScoringResult:
        """Rebuild the `ScoringResult`. Raise StoreError if a column is unknown to this release."""
        columns = {key: array.to_numpy() for key, array in self.result.items()}
        result = ScoringResult(
            prediction=columns.pop("prediction", None),
            probabilities=columns.pop("probabilities", None),
            value=columns.pop("value", None),
            score=columns.pop("score", None),
            fired_rules=columns.pop("fired", None),
            decision_indexes=columns.pop("verdict", None),
            reason_indexes=columns.pop("reasons", None),
        )
        if columns:
            raise StoreError(
                f"A later release of Rulewood logged the result columns {format_list(list(columns))}. "
                "Upgrade to read the decision log."
            )
        return result


def get_result_columns(result: ScoringResult) -> dict[str, NDArray[Any] | None]:
    """Return each column of `result` under its key in a log entry. The keys must not change."""
    return {
        "prediction": result.prediction,
        "probabilities": result.probabilities,
        "value": result.value,
        "score": result.score,
        "fired": result.fired_rules,
        "verdict": result.decision_indexes,
        "reasons": result.reason_indexes,
    }


class ShadowDisagreement(msgspec.Struct, array_like=True):
    """A shadow version's answer that differs from the one served as `decision_id`."""

    decision_id: str
    outcome: LoggedAnswer


EntryBody: TypeAlias = LoggedRecord | list[LoggedRecord] | LoggedColumns | ShadowDisagreement


class LogEntry(msgspec.Struct, Generic[_Body], array_like=True, gc=False):
    """One link of a writer's hash chain: the metadata of a request, and a body of the type `kind`."""

    sequence: int
    """The 1-based position in the writer's chain."""
    timestamp_microseconds: int
    """The time since the Unix epoch."""
    model_name: str
    version: int
    request_id: str
    kind: EntryKind
    row_count: int
    body: _Body
    salt: bytes = b""
    subject_ids: SubjectIds = ""
    row_salts: bytes = b""
    """The concatenated salts of the rows, if each row has its own subject id."""
    erased_rows: dict[int, bytes] = {}
    """The subject key and digest of each erased row, by batch index. The other fields omit those rows."""

    def list_batch_indexes(self) -> list[int]:
        """Return the original batch index of each row of `body`."""
        original_count = self.row_count + len(self.erased_rows)
        return [index for index in range(original_count) if index not in self.erased_rows]

    def to_index_columns(self) -> tuple[int, int, str, int, str | None, int, int]:
        """Return the values that the database stores in searchable columns beside the payload."""
        request_key = hash_request_id(self.request_id)
        return (
            self.sequence,
            self.timestamp_microseconds,
            self.model_name,
            self.version,
            request_key,
            int(self.kind),
            self.row_count,
        )


class ChainedEntry(NamedTuple):
    """An encoded entry and its chain hash."""

    payload: bytes
    """An encoded `LogEntry`."""
    chain_hash: bytes


def get_logged_features(model: Model) -> dict[str, Feature]:
    """Return the fields that are logged for `model`, by name: features, protected columns, policy fields.

    A derived feature is not logged, because it is recomputed from the fields that the caller sent.
    """
    derived_names = {step.name for step in model.derivation.steps} if model.derivation else ()
    features = (*model.schema.features, *model.schema.protected, *model.inputs)
    return {feature.name: feature for feature in features if feature.name not in derived_names}


def format_decision_id(writer: str, sequence: int) -> str:
    """Return an entry's id, `WRITER-SEQUENCE`. The id of a row in a batch has the suffix `.INDEX`."""
    return f"{writer}-{sequence}"


def truncate_request_id(request_id: str) -> str:
    """Shorten an id that exceeds `MAX_REQUEST_ID_LENGTH` to that length. Its hash keeps it unique."""
    suffix = f"…{hash_request_id(request_id)}"
    return request_id[: MAX_REQUEST_ID_LENGTH - len(suffix)] + suffix


def hash_request_id(request_id: str) -> str | None:
    """Hash a request id to a fixed-length key for the database index. Return None if the id is empty."""
    return hashlib.sha256(request_id.encode(errors="replace")).hexdigest()[:32] if request_id else None


encode_entry = msgspec.msgpack.Encoder().encode
decode_entry = msgspec.msgpack.Decoder(LogEntry[msgspec.Raw]).decode

RECORD_ENTRY_DECODER = msgspec.msgpack.Decoder(LogEntry[LoggedRecord])
RECORDS_ENTRY_DECODER = msgspec.msgpack.Decoder(LogEntry[list[LoggedRecord]])
COLUMNS_ENTRY_DECODER = msgspec.msgpack.Decoder(LogEntry[LoggedColumns])
DISAGREEMENT_ENTRY_DECODER = msgspec.msgpack.Decoder(LogEntry[ShadowDisagreement])
