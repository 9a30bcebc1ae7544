"""The syntax of model names, aliases and version references."""

import unicodedata
from dataclasses import dataclass
from typing import Self

from rulewood.errors import truncate_repr
from rulewood_store.errors import NotFoundError, StoreError

LIVE, CHALLENGER, SHADOW = "live", "challenger", "shadow"
MAX_NAME_LENGTH = 128
PINNED_MODELS_NAME = ".pinned"
"""Holds the models that are stored only as parts of flows. It is invalid, so no reference selects it."""


@dataclass(frozen=True, slots=True)
class Reference:
    """A model name with a version number or an alias, written `NAME@3` or `NAME@ALIAS`."""

    name: str
    """The model name."""
    selector: int | str = LIVE
    """A version number or an alias."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse a reference.

        Args:
            text: `NAME`, `NAME@3` or `NAME@ALIAS`. A bare name selects the alias "live".

        Returns:
            The reference. The version is not required to exist.

        Raises:
            NotFoundError: If `text` is not a valid reference.
        """
        name, separator, selector = text.partition("@")
        if not _is_valid_name(name) or (separator and not _is_valid_name(selector)):
            raise NotFoundError(
                f"{truncate_repr(text)} does not name a model. Write NAME, NAME@3 or NAME@ALIAS."
            )
        return cls(name, int(selector) if selector.isdecimal() else selector or LIVE)

    def __str__(self) -> str:
        return f"{self.name}@{self.selector}"


def check_name(name: str, subject: str = "a model") -> None:
    """Validate the name of a model or an alias.

    Args:
        name: Up to 128 letters, digits, "_", "-" and ".". It must not begin with "-" or ".".
        subject: What is being named, for the error message.

    Raises:
        StoreError: If `name` is invalid.
    """
    if not _is_valid_name(name):
        raise StoreError(
            f"{truncate_repr(name)} cannot be the name of {subject}. Use up to {MAX_NAME_LENGTH} letters, "
            "digits, '_', '-' and '.', and do not begin with '-' or '.'."
        )


def check_alias(alias: str) -> None:
    """Raise StoreError if `alias` is not a valid name, or could be parsed as a version number."""
    check_name(alias, "an alias")
    if alias.isdecimal():
        raise StoreError(f"{alias!r} cannot be the name of an alias, because it is a version number.")


def _is_valid_name(text: str) -> bool:
    """Return whether `text` is a valid name. Any Unicode letter, mark or number is allowed."""
    return (
        0 < len(text) <= MAX_NAME_LENGTH
        and text[0] not in "-."
        and all(character in "_-." or unicodedata.category(character)[0] in "LMN" for character in text)
    )
