"""Text escaping and JSON encoding that round-trip through every supported database."""

import json
import re
from typing import TypeVar

import msgspec

from rulewood.exchange.codec.base import from_builtins, to_builtins
from rulewood_store.errors import StoreError

# PostgreSQL rejects NUL, and no driver can send a lone surrogate. All other text is stored unchanged.
ESCAPE_CHARACTER = "␀"
_UNSTORABLE_PATTERN = re.compile(f"[\0\ud800-\udfff{ESCAPE_CHARACTER}]")
_ESCAPE_PATTERN = re.compile(f"{ESCAPE_CHARACTER}([0-9a-f]{{4}})")
_UNKNOWN_KEY_PATTERN = re.compile("Object contains unknown field `(.*?)`")

T = TypeVar("T")


def is_storable(text: str) -> bool:
    """Return whether `text` can be stored without escaping."""
    return "\0" not in text if text.isascii() else not _UNSTORABLE_PATTERN.search(text)


def escape_text(text: str) -> str:
    """Replace each NUL, surrogate and `ESCAPE_CHARACTER` with `ESCAPE_CHARACTER` and four hex digits."""
    return _UNSTORABLE_PATTERN.sub(lambda match: f"{ESCAPE_CHARACTER}{ord(match[0]):04x}", text)


def unescape_text(text: str) -> str:
    """Reverse `escape_text`."""
    return _ESCAPE_PATTERN.sub(lambda match: chr(int(match[1], 16)), text)


def to_json(stored: object) -> str:
    """Serialize a `StoredObject`, or a container of JSON-compatible values, as the text that is digested.

    Raises:
        StoreError: If `stored` contains a value that has no JSON representation.
    """
    try:
        return json.dumps(to_builtins(stored), ensure_ascii=False)
    except TypeError as error:
        raise StoreError(f"The model cannot be stored: {error}.") from None


def from_json(text: str, stored_type: type[T]) -> T:
    """Parse the output of `to_json` as `stored_type`. An absent optional key takes its default.

    Raises:
        StoreError: If a key at any depth is unknown to this release.
    """
    try:
        return from_builtins(json.loads(text), stored_type)
    except msgspec.ValidationError as error:
        if unknown_key := _UNKNOWN_KEY_PATTERN.match(str(error)):
            raise StoreError(
                f"A later release of Rulewood stored the key {unknown_key[1]!r}. Upgrade to use the model."
            ) from None
        raise
