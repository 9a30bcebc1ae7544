"""Add rows to a stored model, and store the result as a new version."""

from dataclasses import dataclass

from rulewood.data.sources import DataSource
from rulewood.model import Model
from rulewood.policy.lint import lint_policy
from rulewood.training.incremental import update
from rulewood_store.operations.notices import ignore_policy_warnings
from rulewood_store.operations.versions import load_version
from rulewood_store.registry.versions import Version
from rulewood_store.store import Store


@dataclass(frozen=True)
class UpdateResult:
    """A version that was updated incrementally from `parent`."""

    version: Version
    parent: Version
    model: Model
    """The updated model, before it inherited from the live version."""
    policy_warnings: list[str]
    """The warnings for the stored policy, which may be inherited."""


def update_version(
    store: Store,
    model: str,
    data: DataSource,
    *,
    promote: bool = False,
    force: bool = False,
    reason: str = "",
    **options: object,
) -> UpdateResult:
    """Add rows to a stored `bayes` or `mbr` model, and store the result as its next version.

    Args:
        store: The model store.
        model: A reference to the version to update.
        data: The additional rows.
        promote: Whether to make the new version live.
        force: Whether to promote despite a breaking change to the inputs or outputs.
        reason: The reason for the promotion, for the alias history.
        **options: The options for reading `data`.

    Returns:
        The new version and its parent.

    Raises:
        ModelError: If the algorithm does not support incremental updates.
        IncompatibleError: If the promotion needs `force`. The version is still stored.
    """
    parent, parent_model = load_version(store, model)
    with ignore_policy_warnings():
        updated_model = parent.set_as_parent_of(update(parent_model, data, **options))
        version = store.publish(parent.name, updated_model, promote=promote, force=force, reason=reason)
    stored_model = store.load(str(version))
    return UpdateResult(version, parent, updated_model, lint_policy(stored_model.policy, stored_model))
