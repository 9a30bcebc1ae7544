"""Resolution of the references in MODEL statements to stored versions."""

import re
from typing import Protocol

from rulewood.errors import ModelError
from rulewood.model import Model
from rulewood.policy.definition import PinnedModel
from rulewood_store.errors import NotFoundError
from rulewood_store.registry.versions import Version

_PIN_COMMENT = re.compile(r"\n# Pinned model: (\S+) ([0-9a-f]{64})[ \t\r]*(?:\n|\Z)")
_NUMBERED_REFERENCE = re.compile(r".+@\d+")


class _VersionReader(Protocol):
    """The methods of `Store` that the resolver uses."""

    def version(self, reference: str) -> Version: ...

    def load(self, reference: str) -> Model: ...

    def load_by_digest(self, digest: str) -> Model | None: ...


class StoreModelResolver:
    """Pins `NAME`, `NAME@ALIAS` or `NAME@3` to a version and its digest, for one flow or policy.

    A flow that came from another store keeps that store's names and numbers, which can mean other models
    here. So a reference is resolved by a pin comment, or else as the previous version pinned it, or else
    in the store. Each is resolved once, so every statement sees one version even if an alias moves.

    Attributes:
        warnings: A message for each reference that was not resolved to this store's version of that name.
    """

    def __init__(self, store: _VersionReader, previous: Model | None) -> None:
        steps = previous.policy.model_steps if previous and previous.policy else ()
        self._store, self._previous_pins = store, {step.pinned.reference: step.pinned for step in steps}
        self._commented_digests: dict[str, str] = {}
        self._resolved: dict[str, PinnedModel] = {}
        self.warnings: list[str] = []

    def __call__(self, reference: str) -> PinnedModel:
        """Return the version that `reference` selects. Raise RulewoodError if there is none."""
        if reference not in self._resolved:
            pinned = self._resolve_reference(reference)
            if self._resolved.setdefault(pinned.reference, pinned) != pinned:
                raise ModelError(
                    f"{pinned.reference} would name two models: this store's, and one from another store. "
                    "Import one of them under another name, and use that name."
                )
            self._resolved[reference] = pinned
        return self._resolved[reference]

    def extract_pin_comments(self, text: str) -> str:
        """Apply the comments that `format_pin_comments` wrote in `text`, and return it without them."""
        self._commented_digests.update(_PIN_COMMENT.findall(text))
        return _PIN_COMMENT.sub("", text)

    def format_pin_comments(self, model: Model) -> str:
        """Format a comment with the digest of each model of `model` that its reference does not select."""
        steps = model.policy.model_steps if model.policy else ()
        return "".join(
            f"\n# Pinned model: {reference} {digest}\n"
            for reference, digest in {step.pinned.reference: step.pinned.digest for step in steps}.items()
            if not _NUMBERED_REFERENCE.fullmatch(reference)
            or self._find_digest(reference) != digest
            or (reference in self._previous_pins and self._previous_pins[reference].digest != digest)
        )

    def _resolve_reference(self, reference: str) -> PinnedModel:
        """Resolve `reference` without the cache."""
        if digest := self._commented_digests.get(reference):
            if (model := self._store.load_by_digest(digest)) is None:
                raise NotFoundError(
                    f"This store has no model with the digest in the 'Pinned model' comment for {reference}. "
                    "Move the flow as JSON, which contains its models, or delete that comment."
                )
            return PinnedModel(reference, digest, model)
        local_digest = self._find_digest(reference)
        pinned = self._previous_pins.get(reference)
        if pinned and (local_digest is None or _NUMBERED_REFERENCE.fullmatch(reference)):
            if local_digest not in (None, pinned.digest):
                self.warnings.append(
                    f"{reference} is still the model that the previous version pinned in another store, and "
                    f"not this store's {reference}. To use this store's, refer to it by an alias."
                )
            return pinned
        version = self._store.version(reference)
        return PinnedModel(str(version), version.digest, self._store.load(str(version)))

    def _find_digest(self, reference: str) -> str | None:
        """Return the digest of this store's version `reference`, or None if there is no such version."""
        try:
            return self._store.version(reference).digest
        except NotFoundError:
            return None
