"""Validate the subject ids of a request."""

from collections.abc import Sequence

from rulewood_service.errors import InvalidRequestError
from rulewood_service.runtime.limits import check_size
from rulewood_store.decision_log.entries import MAX_SUBJECT_ID_LENGTH, SubjectIds


def check_subject_id(subject_id: str) -> None:
    """Raise OverloadedError if `subject_id` has more than `MAX_SUBJECT_ID_LENGTH` characters."""
    check_size("The subject id", len(subject_id), "characters", MAX_SUBJECT_ID_LENGTH)


def resolve_subject_ids(subject_id: str, subject_ids: Sequence[str], row_count: int) -> SubjectIds:
    """Return a batch's one subject id, or its list of one for each of `row_count` rows.

    Raises:
        InvalidRequestError: If both are set, or if `subject_ids` has another length than `row_count`.
        OverloadedError: If an id is too long.
    """
    check_subject_id(max(subject_ids, key=len, default=subject_id))
    if not subject_ids:
        return subject_id
    if subject_id:
        raise InvalidRequestError("Send one 'subject_id' for all records, or one for each record, not both.")
    if len(subject_ids) != row_count:
        raise InvalidRequestError(
            f"'subject_ids' must have one id for each of the {row_count:,} records, got {len(subject_ids):,}."
        )
    return subject_ids[0] if len(set(subject_ids)) == 1 else list(subject_ids)


def list_row_subject_ids(subject_ids: SubjectIds, row_count: int) -> list[str]:
    """Return the subject id of each of `row_count` rows."""
    return [subject_ids] * row_count if isinstance(subject_ids, str) else subject_ids
