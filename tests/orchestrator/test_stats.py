import subprocess
import sys
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from episweep import stats
from support.lazy import stats as scipy


def ends(found):
    return found.low, found.high


def ratio(totals):
    return totals[:, 0] / totals[:, 1]


def test_importing_the_package_reaches_stats_and_loads_no_heavy_library():
    code = "import episweep, sys; episweep.stats.mean; assert not {'numpy', 'scipy', 'duckdb'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    "values",
    [
        [1, None, 2.0, Decimal(6), float("nan")],
        (value for value in (True, 2, 6)),
        np.array([1, 2, np.nan, 6], np.float32),
        np.ma.array([1, 2, 0, 6], mask=[0, 0, 1, 0]),
        pa.chunked_array([[1, None], [2, 6]]),
    ],
)
def test_values_come_in_any_container_and_a_missing_one_is_no_zero(values):
    found = stats.mean(values)
    assert found == stats.mean([1, 2, 6])
    assert (found.value, found.n, found.error) == (3, 3, pytest.approx(scipy.sem([1, 2, 6])))


def test_a_missing_value_takes_its_label_and_its_pair_along():
    assert stats.mean([1, None, 2, 6], clusters=list("abac")) == stats.mean([1, 2, 6], clusters=list("aac"))
    assert stats.difference([0, 9, 0, 0], [1, None, 2, 6], paired=True) == stats.mean([1, 2, 6])


def test_too_little_gives_no_interval():
    assert stats.mean([]) == stats.rate([None]) == stats.bootstrap([], ratio) == stats.Estimate(n=0)
    assert stats.mean([3]).columns("x") == {"x": 3, "x_low": None, "x_high": None}
    assert stats.difference([1, 2], []).value is None
    assert ends(stats.difference([3], [4, 5])) == ends(stats.difference([3, 3], [3, 3])) == (None, None)
    assert ends(stats.bootstrap([(1, 2), (2, 4)], ratio)) == (None, None)
    assert stats.bootstrap([(1, 0), (2, 0)], ratio).value is None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: stats.mean([1, "2"]), "Item 1 of values is '2'"),
        (lambda: stats.mean([1, float("inf")]), "Item 1 of values is inf"),
        (lambda: stats.mean([(1,), (2,)]), r"Item 0 of values is \(1,\)"),
        (lambda: stats.mean({1: 2}), "not as dict"),
        (lambda: stats.mean(3), "not as int"),
        (lambda: stats.rate([0, 1, 2]), "use stats.mean"),
        (lambda: stats.mean([1, 2], clusters=["a"]), "2 values and 1 labels"),
        (lambda: stats.mean([1, 2], clusters="id"), "not as str"),
        (lambda: stats.mean([1, 2], clusters=[[1], [2]]), "a text, a number or a tuple"),
        (lambda: stats.mean([1, 2], seeds=[0, 1]), "pass the seeds as clusters"),
        (lambda: stats.difference([1, 2], [1], paired=True), "a has 2 and b has 1"),
        (lambda: stats.difference([1, 2], [1, 2], clusters=[0, 1]), "paired=True"),
        (lambda: stats.bootstrap([(1, 2), (1,)], ratio), "one length"),
        (lambda: stats.bootstrap([(1, 2)], np.sum), "one figure for each row"),
        (lambda: stats.from_error(1, -1), "error of 0 or more"),
    ],
)
def test_bad_input_is_refused_with_its_remedy(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_known_error_gets_the_normal_interval_or_students():
    assert ends(stats.from_error(1, 2)) == pytest.approx(scipy.norm.interval(0.95, 1, 2))
    assert ends(stats.from_error(1, 2, freedom=4)) == pytest.approx(scipy.t.interval(0.95, 4, 1, 2))


def test_a_bootstrap_resamples_whole_clusters_in_whatever_order_they_come():
    values = np.random.default_rng(0).normal(size=200)
    rows, clusters = [(value, 1) for value in values], list(range(200))
    found = stats.bootstrap(rows, ratio, clusters=clusters)
    assert ends(found) == pytest.approx(ends(stats.mean(values)), abs=0.02)
    assert ends(stats.bootstrap(rows[::-1] * 5, ratio, clusters=clusters[::-1] * 5)) == pytest.approx(ends(found))


def test_a_difference_of_independent_rates_is_covered_whatever_the_rates_are():
    samples = [[1] * wins + [0] * (20 - wins) for wins in range(21)]
    low, high = np.moveaxis([[ends(stats.difference(a, b)) for b in samples] for a in samples], -1, 0)
    chances = {rate: scipy.binom.pmf(range(21), 20, rate) for rate in np.linspace(0, 1, 101)}
    coverage = [a @ ((low <= q - p) & (q - p <= high)) @ b for p, a in chances.items() for q, b in chances.items()]
    assert min(coverage) >= 0.938 and np.mean(coverage) <= 0.965
