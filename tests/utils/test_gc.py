import gc

import pytest

from rulewood.utils.gc import RAISED_GC_THRESHOLD, raise_gc_threshold


@pytest.mark.parametrize("first_exit_index", [0, 1])
def test_overlapping_contexts_restore_gc_threshold(first_exit_index):
    original_threshold, contexts = gc.get_threshold(), [raise_gc_threshold(), raise_gc_threshold()]
    for context in contexts:
        context.__enter__()
    assert (gc.isenabled(), gc.get_threshold()[0]) == (True, RAISED_GC_THRESHOLD)
    for context in contexts[first_exit_index], contexts[not first_exit_index]:
        context.__exit__(None, None, None)
    assert gc.get_threshold() == original_threshold
