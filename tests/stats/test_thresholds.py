import math
from decimal import ROUND_FLOOR, Context

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rulewood.stats.thresholds import assign_bins, compute_quantile_cuts, find_shortest_decimal

FINITE_FLOATS = st.floats(allow_nan=False, allow_infinity=False)
FOUR_DECIMAL_FLOATS = st.decimals(-(10**6), 10**6, places=4).map(float)


@pytest.mark.parametrize(
    ("lower", "upper", "expected"),
    [(37, 38, 38), (29, 32, 30), (2.45, 2.71, 2.6), (-3, 8, 0), (1e-6, 2e-6, 2e-6), (999, 1200, 1000)],
)
def test_shortest_decimal_matches_examples(lower, upper, expected):
    assert find_shortest_decimal(float(lower), float(upper)) == expected


@given(
    st.lists(FINITE_FLOATS, min_size=2, max_size=2, unique=True).map(sorted)
    | FINITE_FLOATS.map(lambda x: [x, x])
)
def test_shortest_decimal_separates_any_two_floats(pair):
    lower, upper = pair if pair[0] < pair[1] else sorted([pair[0], math.nextafter(pair[0], 1.5 - pair[0])])
    assert lower == upper or lower < find_shortest_decimal(lower, upper) <= upper


@given(st.lists(FOUR_DECIMAL_FLOATS, min_size=2, max_size=2, unique=True).map(sorted))
def test_no_decimal_with_fewer_digits_separates(pair):
    lower, upper = pair
    digit_count = len(
        Context().create_decimal(repr(find_shortest_decimal(lower, upper))).normalize().as_tuple().digits
    )
    for precision in range(1, digit_count):
        assert float(Context(precision, ROUND_FLOOR).create_decimal(repr(upper))) <= lower


def test_frequent_value_occupies_only_one_quantile_bin():
    values = np.concatenate([np.zeros(9000), np.random.default_rng(0).random(1000) + 1])
    bin_sizes = np.bincount(np.searchsorted(compute_quantile_cuts(values, None, 11), values, "right"))
    assert bin_sizes[0] == 9000
    assert len(bin_sizes) == 11
    assert bin_sizes[1:].max() < 150


@pytest.mark.parametrize("cut_count", [0, 1, 2, 3, 4, 255, 256, 1000])
def test_assign_bins_matches_right_sided_searchsorted(cut_count):
    cuts, values = np.arange(cut_count) * 2.0, np.arange(-2.0, 2 * cut_count + 2)
    assert assign_bins(cuts, values, -1).tolist() == np.searchsorted(cuts, values, "right").tolist()
    assert assign_bins(cuts, np.array([np.nan, -np.inf, np.inf]), -1).tolist() == [-1, 0, cut_count]
