"""Runs the folds of one table, locally or on a cluster."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, TypeVar

from rulewood.cluster.connection import connect_to_cluster
from rulewood.cluster.tasks import broadcast_value, iter_ordered_results
from rulewood.core.column_view import AnyColumn
from rulewood.evaluation.folds import Fold

if TYPE_CHECKING:
    from distributed import Client, Future

_Result = TypeVar("_Result")


class FoldRunner:
    """Runs folds sequentially in this process."""

    def map_folds(self, function: Callable[[Fold], _Result], folds: Iterable[Fold]) -> Iterator[_Result]:
        """Yield `function(fold)` in order. All folds passed to one runner must come from the same table."""
        return map(function, folds)


class _ClusterRunner(FoldRunner):
    """Runs folds on Dask workers, sending the table's columns to the cluster only once."""

    def __init__(self, client: "Client") -> None:
        self._client = client
        self._columns: Future[Any] | None = None

    def map_folds(self, function: Callable[[Fold], _Result], folds: Iterable[Fold]) -> Iterator[_Result]:
        folds = iter(folds)
        for first_fold in islice(folds, 1):
            self._columns = self._columns or broadcast_value(self._client, first_fold.training.table_columns)
            tasks = (
                partial(_run_fold, function, _replace_columns(fold, ()))
                for fold in chain([first_fold], folds)
            )
            yield from iter_ordered_results(self._client, tasks, self._columns)


@contextmanager
def open_fold_runner(scheduler: str | None) -> Iterator[FoldRunner]:
    """Yield a runner on the cluster at `scheduler`, or a local runner if it is None."""
    if scheduler is None:
        yield FoldRunner()
    else:
        with connect_to_cluster(scheduler) as client:
            yield _ClusterRunner(client)


def _replace_columns(fold: Fold, columns: tuple[AnyColumn, ...]) -> Fold:
    """Return a copy of `fold` whose datasets use `columns` as their table."""
    return Fold(replace(fold.training, table_columns=columns), replace(fold.test, table_columns=columns))


def _run_fold(function: Callable[[Fold], _Result], fold: Fold, columns: tuple[AnyColumn, ...]) -> _Result:
    """Restore the columns of `fold` on a worker, and apply `function` to it."""
    return function(_replace_columns(fold, columns))
