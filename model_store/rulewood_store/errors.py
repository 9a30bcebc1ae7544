"""The model store's exceptions."""

from collections.abc import Callable, Sequence

from rulewood.errors import RulewoodError, format_suggestion


class StoreError(RulewoodError):
    """A store operation failed. This is the base class of the store's exceptions."""


class NotFoundError(StoreError):
    """The requested model, version or alias does not exist."""


class StoreUnavailableError(StoreError):
    """The database is unreachable or temporarily unusable. A retry may succeed."""


class TamperedError(StoreError):
    """The rows of a version or of the decision log were modified after they were written."""


class IncompatibleError(StoreError):
    """Moving an alias would be a breaking change for its callers, and `force` was not set."""


class NoModelError(NotFoundError):
    """No model has the requested name. The message can reveal the store's location and other model names."""

    def __init__(self, name: str, known_names: Sequence[str] = (), note: str = "") -> None:
        super().__init__(name, known_names, note)
        self._name, self._known_names, self._note = name, known_names, note

    def __str__(self) -> str:
        hint = self._note or format_suggestion(self._name, self._known_names)
        return f"There is no model {self._name!r}. {hint}"

    def format_filtered_message(self, is_visible: Callable[[str], bool]) -> str:
        """Return the message without the store's location, suggesting only names that pass `is_visible`."""
        return str(NoModelError(self._name, list(filter(is_visible, self._known_names))))
