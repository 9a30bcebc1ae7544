"""Route traffic to versions: promotion, and canary and shadow deployment."""

from rulewood.errors import OptionError
from rulewood_store.references import LIVE, Reference
from rulewood_store.registry.aliases import Move
from rulewood_store.store import Store


def promote_version(
    store: Store, version: str, *, alias: str = LIVE, force: bool = False, reason: str = ""
) -> Move:
    """Point an alias at a version, rejecting a bare model name where that would change nothing.

    Args:
        store: The model store.
        version: A reference such as "credit@3".
        alias: The alias to move.
        force: Whether to move it despite a breaking change to the inputs or outputs.
        reason: The reason, for the alias history.

    Returns:
        The new entry of the alias history.

    Raises:
        OptionError: If `version` is a bare name, which means the live version, and `alias` is "live".
        IncompatibleError: If the change needs `force`.
    """
    if "@" not in version and alias == LIVE:
        latest = store.versions(version)[-1]
        raise OptionError(f"The version must be NAME@VERSION, got {version!r}. The latest is {latest}.")
    return store.promote(version, alias=alias, force=force, reason=reason)


def challenge_version(
    store: Store,
    version: str,
    *,
    share: float | None = None,
    shadow: bool = False,
    stop: bool = False,
    force: bool = False,
    reason: str = "",
) -> list[Move]:
    """Start a canary or shadow deployment of a version, or stop both for its model.

    Args:
        store: The model store.
        version: A reference such as "credit@3". With `stop`, the model name is enough.
        share: The fraction of live traffic that the version answers as the challenger.
        shadow: Whether the version scores live traffic in shadow, without answering it.
        stop: Whether to remove the model's challenger and shadow aliases.
        force: Whether to start despite a breaking change to the inputs or outputs.
        reason: The reason, for the alias history.

    Returns:
        The new entries of the alias history.

    Raises:
        OptionError: Unless exactly one of `share`, `shadow` and `stop` is set.
        IncompatibleError: If the change needs `force`.
    """
    if (share is not None) + shadow + stop != 1:
        raise OptionError("Set exactly one of `share`, `shadow=True` and `stop=True`.")
    if stop:
        return store.end_challenges(Reference.parse(version).name, reason=reason)
    return [store.start_challenge(version, share, force=force, reason=reason)]
