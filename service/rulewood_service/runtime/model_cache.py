"""The in-memory model cache. Aliased versions stay loaded, and other versions are loaded on demand."""

import logging
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from time import monotonic
from typing import NamedTuple

from rulewood.errors import ModelError, RulewoodError
from rulewood.utils.database_timeouts import set_response_timeout
from rulewood_service.observability.metrics import (
    LOADED_VERSION,
    RELOAD_FAILURES,
    SERVING_VERSION,
    STORE_UP,
    MetricSample,
)
from rulewood_service.runtime.limits import ConcurrencyLimiter, ServerLimits
from rulewood_service.runtime.served_model import ServedModel
from rulewood_service.runtime.traffic_split import TrafficSplit
from rulewood_store import CHALLENGER, LIVE, SHADOW, Reference, Store, StoreUnavailableError

POLL_INTERVAL_SECONDS = 0.25
_RETRY_DELAY_SECONDS = 5
# As fractions of `store_timeout_seconds`: when a pending poll counts as an outage, and when it times out.
_POLL_OVERDUE_FRACTION, _POLL_TIMEOUT_FRACTION = 0.2, 0.5

_log = logging.getLogger(__name__)


class _LoadFailure(NamedTuple):
    """A cached load error, and the `time.monotonic` value after which to retry."""

    error: RulewoodError
    retry_at: float


class ModelRegistry:
    """The loaded model versions, indexed by reference, with an LRU cache for those that have no alias.

    Each poll compares their digests with the store's, because a restore can reuse a version number.
    """

    def __init__(self, store: Store, limits: ServerLimits, batch_limiter: ConcurrencyLimiter) -> None:
        self._store, self._batch_limiter = store, batch_limiter
        self._max_unaliased_versions = limits.spare_versions
        self._store_timeout_seconds = limits.store_timeout_seconds
        self._store_limiter = ConcurrencyLimiter(
            "calls that wait for the model store", limits.slow_calls, max_running=1
        )
        self._lock = threading.Lock()  # Never held during a load, and never acquired on a cache hit.
        self._loaded: dict[tuple[str, int], ServedModel] = {}
        self._aliased: dict[tuple[str, str], ServedModel] = {}
        self._by_reference: dict[str, ServedModel] = {}
        self._failures: dict[tuple[str, int, str], _LoadFailure] = {}
        self._failure_counts: Counter[str] = Counter()
        self._is_store_up = True
        self._poll_overdue_at = float("inf")
        self._has_aliases = False
        self._traffic_fractions: dict[str, float] = {}
        self.traffic_splits: dict[str, TrafficSplit] = {}
        """Keyed by the references to a live version, `NAME` and `NAME@live`, as is `shadow_models`."""
        self.shadow_models: dict[str, ServedModel] = {}

    @property
    def is_ready(self) -> bool:
        """Whether an aliased version is loaded, or the store has no aliases and so nothing to load."""
        return bool(self._aliased) or not self._has_aliases

    def get_model(self, reference: str) -> ServedModel:
        """Return the version that `reference` names, loading it from the store on a cache miss."""
        served_model = self._by_reference.get(reference) or self._fetch_model(reference)
        served_model.last_used_at = monotonic()
        return served_model

    @contextmanager
    def limit_store_call(self) -> Iterator[None]:
        """Apply the concurrency limit and the timeout of a request that reads the store."""
        with self._store_limiter, set_response_timeout(self._store_timeout_seconds):
            yield

    def refresh_aliases(self) -> None:
        """Poll the store and apply its changes. After a failure, an alias keeps its current version."""
        with self._lock:
            cached_models, cached_aliases = self._loaded.copy(), set(self._aliased)
        self._poll_overdue_at = monotonic() + self._store_timeout_seconds * _POLL_OVERDUE_FRACTION
        try:
            with set_response_timeout(self._store_timeout_seconds * _POLL_TIMEOUT_FRACTION):
                aliases, traffic_fractions, digests = self._store.poll_aliases(cached_models)
        except Exception as error:
            if self._is_store_up:
                _log.warning("The loaded models keep serving, but the store cannot be polled: %s", error)
            self._is_store_up = False
            return
        finally:
            self._poll_overdue_at = float("inf")
        if not self._is_store_up:
            _log.info("The model store is reachable again.")
        self._is_store_up = True
        for (name, alias), number in aliases.items():
            current, digest = self._aliased.get((name, alias)), digests[name, number]
            if current is None or (current.version, current.digest) != (number, digest):
                self._update_alias(name, alias, number, digest)
        self._has_aliases = bool(aliases)
        removed_aliases = cached_aliases - aliases.keys()
        stale_models = [model for key, model in cached_models.items() if digests.get(key) != model.digest]
        if removed_aliases or stale_models or traffic_fractions != self._traffic_fractions:
            with self._lock:
                self._traffic_fractions = traffic_fractions
                for key in removed_aliases:
                    self._aliased.pop(key, None)
                for served_model in stale_models:
                    self._evict_version(served_model)
                self._rebuild_index()

    def get_aliased_models(self) -> dict[tuple[str, str], ServedModel]:
        """Return a snapshot of the version that serves each (name, alias)."""
        with self._lock:
            return self._aliased.copy()

    def list_loaded_models(self) -> list[ServedModel]:
        """Return a snapshot of the versions in memory."""
        with self._lock:
            return list(self._loaded.values())

    def collect_metrics(self) -> Iterator[MetricSample]:
        """Yield the store status, the cache metrics and each loaded version's prediction counters."""
        with self._lock:
            loaded, aliased, failures = self._loaded.copy(), self._aliased.copy(), self._failure_counts.copy()
        yield MetricSample(STORE_UP, (), self._is_store_up and monotonic() < self._poll_overdue_at)
        for key, served_model in aliased.items():
            yield MetricSample(SERVING_VERSION, key, served_model.version)
        for name in {name for name, _ in loaded} | failures.keys():
            yield MetricSample(RELOAD_FAILURES, (name,), failures[name])
        for (name, number), served_model in loaded.items():
            yield MetricSample(LOADED_VERSION, (name, str(number)), 1)
            yield from served_model.counters.collect_metrics()

    def _update_alias(self, name: str, alias: str, number: int, digest: str) -> None:
        """Load version `number` and point `alias` to it. Leave the alias unchanged if loading fails."""
        try:
            served_model = self._load_version(name, number, digest)
        except RulewoodError:
            return  # `_load_version` has logged and counted the error. A later poll retries.
        with self._lock:
            self._aliased[name, alias] = self._cache_version(served_model)
            self._rebuild_index()
        _log.info("%s@%s is version %d.", name, alias, number)

    def _fetch_model(self, reference: str) -> ServedModel:
        """Load and cache a pinned version, or the target of an alias created since the last poll."""
        selector = Reference.parse(reference).selector
        with self._batch_limiter.release_temporarily(), self.limit_store_call():
            if served_model := self._by_reference.get(reference):
                return served_model
            version = self._store.version(reference)
            served_model = self._load_version(version.name, version.number, version.digest)
            with self._lock:
                served_model = self._cache_version(served_model)
                if isinstance(selector, str):
                    served_model = self._aliased.setdefault((version.name, selector), served_model)
                self._rebuild_index()
            return served_model

    def _cache_version(self, served_model: ServedModel) -> ServedModel:
        """Add `served_model` unless its digest is cached, and return the cached one. Requires `_lock`."""
        key = served_model.name, served_model.version
        if (cached_model := self._loaded.get(key)) and cached_model.digest != served_model.digest:
            self._evict_version(cached_model)
        return self._loaded.setdefault(key, served_model)

    def _evict_version(self, served_model: ServedModel) -> None:
        """Remove a version that the store no longer has, and its aliases. Requires `_lock`."""
        if self._loaded.get(key := (served_model.name, served_model.version)) is served_model:
            _log.warning("%s@%d was unloaded, because the store no longer has its digest.", *key)
            del self._loaded[key]
            self._aliased = {
                alias_key: model for alias_key, model in self._aliased.items() if model is not served_model
            }

    def _load_version(self, name: str, number: int, digest: str) -> ServedModel:
        """Return a cached or newly loaded version.

        A failure is cached for `_RETRY_DELAY_SECONDS`, unless the cause is a store outage.
        """
        key = name, number, digest
        if (served_model := self._loaded.get((name, number))) and served_model.digest == digest:
            return served_model
        if (failure := self._failures.get(key)) and monotonic() < failure.retry_at:
            raise copy(failure.error)  # Re-raising one instance would grow its traceback without bound.
        try:
            return ServedModel(name, number, self._store.load(f"{name}@{number}"), digest)
        except Exception as error:
            load_error = (
                error
                if isinstance(error, RulewoodError)
                else ModelError(f"{name}@{number} cannot be loaded.")
            )
            if failure is None:
                _log.error("%s@%d was not loaded: %s", name, number, error, exc_info=load_error is not error)
            retry_delay = 0 if isinstance(error, StoreUnavailableError) else _RETRY_DELAY_SECONDS
            with self._lock:
                self._failures[key] = _LoadFailure(copy(load_error), monotonic() + retry_delay)
                self._failure_counts[name] += 1
            raise load_error from None

    def _rebuild_index(self) -> None:
        """Evict the least recently used unaliased versions, and replace the reference index atomically.

        Also update the logged fields, traffic splits and shadows. The caller must hold `_lock`.
        """
        aliased_models = set(self._aliased.values())
        unaliased_models = sorted(
            set(self._loaded.values()) - aliased_models, key=lambda served_model: -served_model.last_used_at
        )
        for served_model in unaliased_models[self._max_unaliased_versions :]:
            del self._loaded[served_model.name, served_model.version]
        index = {f"{name}@{number}": served_model for (name, number), served_model in self._loaded.items()}
        for (name, alias), served_model in self._aliased.items():
            index[f"{name}@{alias}"] = served_model
            if alias == LIVE:
                index[name] = served_model
        compared_by_name: defaultdict[str, set[ServedModel]] = defaultdict(set)
        for (name, alias), served_model in self._aliased.items():
            if alias in (LIVE, CHALLENGER, SHADOW):
                compared_by_name[name].add(served_model)
        for served_model in self._loaded.values():
            compared_models = (
                compared_by_name[served_model.name]
                if served_model in compared_by_name[served_model.name]
                else ()
            )
            served_model.set_logged_fields(
                served_model.model_fields.union(*(other.model_fields for other in compared_models))
            )
        self._by_reference = index
        self.traffic_splits = {
            reference: TrafficSplit(served_model, self._traffic_fractions.get(served_model.name, 0))
            for reference, served_model in self._iter_candidates(CHALLENGER)
        }
        self.shadow_models = dict(self._iter_candidates(SHADOW))

    def _iter_candidates(self, candidate_alias: str) -> Iterator[tuple[str, ServedModel]]:
        """Yield (live reference, version) for each version with `candidate_alias` that is not also live."""
        for (name, alias), served_model in self._aliased.items():
            if alias == candidate_alias and served_model is not self._aliased.get((name, LIVE)):
                yield from ((name, served_model), (f"{name}@{LIVE}", served_model))
