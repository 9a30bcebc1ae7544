"""The base classes of the stored format, and conversion to and from JSON-compatible values."""

from typing import Any, TypeVar

import msgspec
import numpy as np

from rulewood.errors import truncate_repr

_Stored = TypeVar("_Stored")


class StoredObject(msgspec.Struct, forbid_unknown_fields=True):
    """A JSON object in a stored model. Decoding rejects unknown keys.

    Digests cover the keys and their order, so neither may change. A field's key is its name, unless
    `field(name=...)` gives another. Fields declared under `kw_only=True` follow those of a subclass.

    To add a key without changing existing digests, declare it as `unit: str | UnsetType = UNSET` and leave
    it `UNSET` when the model has the default value. An `UNSET` field is not written.
    """


class UntaggedUnion:
    """A base class for stored objects that are distinguished by their keys, which msgspec cannot do."""

    __slots__ = ()

    @classmethod
    def select_type(cls, value: dict[str, Any]) -> type[StoredObject]:
        """Return the subclass that decodes the JSON object `value`."""
        raise NotImplementedError


def to_builtins(stored: object) -> Any:
    """Convert stored objects to values for `json.dumps`, which unlike msgspec preserves NaN and infinity.

    Raises:
        TypeError: If `stored` contains a value that has no JSON representation.
    """
    return msgspec.to_builtins(stored, enc_hook=_convert_numpy_value)


def from_builtins(value: object, stored_type: type[_Stored]) -> _Stored:
    """Validate the output of `json.loads` and convert it to `stored_type`.

    Raises:
        msgspec.ValidationError: If, at any depth, a key is unknown, a required key is absent, or a value
            has the wrong type.
    """
    return msgspec.convert(value, stored_type, dec_hook=_decode_union)


def _convert_numpy_value(value: object) -> object:
    """Convert a NumPy scalar or array to builtins. Raise TypeError for any other value."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"{truncate_repr(value)} has no JSON representation")


def _decode_union(union_type: type[UntaggedUnion], value: Any) -> StoredObject:
    """Decode `value` as the subclass of `union_type` that its keys select."""
    return from_builtins(value, union_type.select_type(value))
