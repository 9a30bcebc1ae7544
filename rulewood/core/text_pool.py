"""The strings that a block of float64 values refers to by code."""

from typing import Optional


class TextPool:
    """Assigns consecutive codes to strings, so that equal strings have equal codes.

    A pool extends `parent` without changing it, so threads can share a parent. Only one thread may add to a
    pool, and not while a child of that pool is in use.
    """

    def __init__(self, parent: Optional["TextPool"] = None) -> None:
        self._parent = parent
        self._first_code: int = 0 if parent is None else parent._first_code + len(parent._texts)
        self._codes: dict[str, float] = {}
        self._texts: dict[float, str] = {}

    def __len__(self) -> int:
        return self._first_code + len(self._texts)

    def find_code(self, text: str) -> float | None:
        """Return the code of `text`, or None if it has not been added."""
        code = self._codes.get(text)
        return self._parent.find_code(text) if code is None and self._parent is not None else code

    def add_text(self, text: str) -> float:
        """Return the code of `text`, adding it if it is new."""
        if (code := self.find_code(text)) is None:
            code = self._codes[text] = float(self._first_code + len(self._texts))
            self._texts[code] = text
        return code

    def get_text(self, code: float) -> str | None:
        """Return the string of `code`, or None if `code` is NaN or is not in the pool."""
        text = self._texts.get(code)
        return self._parent.get_text(code) if text is None and self._parent is not None else text
