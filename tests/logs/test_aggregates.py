import numpy as np
import pytest

from envkit.logs import aggregate

SCORES = np.random.default_rng(0).lognormal(np.linspace(-2, 2, 26), 0.5, (5, 26))


@pytest.mark.parametrize("shape", [(5, 26), (3, 7), (2, 1)])
def test_the_estimates_are_rliables(shape):
    metrics = pytest.importorskip("rliable.metrics")
    scores = SCORES[: shape[0], : shape[1]]
    found = aggregate(scores)
    assert list(found) == ["iqm", "median", "mean", "optimality_gap"]
    for name, (value, low, high) in found.items():
        assert value == pytest.approx(getattr(metrics, f"aggregate_{name}")(scores), rel=1e-12)
        assert low <= value <= high


def test_the_intervals_are_rliables():
    # From rliable 1.2.0's get_interval_estimates, with 50,000 samples.
    expected = {
        "iqm": (1.1901, 1.476),
        "median": (0.9334, 1.5568),
        "mean": (1.9564, 2.4606),
        "optimality_gap": (0.2802, 0.3209),
    }
    for name, (_, low, high) in aggregate(SCORES).items():
        assert (low, high) == pytest.approx(expected[name], abs=0.03 * (high - low))


def test_runs_are_redrawn_within_each_task():
    assert aggregate([[0, 10], [0, 10]])["mean"] == (5, 5, 5)
    assert aggregate([[0, 1], [1, 0]])["mean"] == (0.5, 0, 1)  # Redrawing whole rows would always give 0.5.


def test_the_seed_decides_the_intervals():
    assert aggregate(SCORES[:, :4], seed=1) == aggregate(SCORES[:, :4].tolist(), seed=1) != aggregate(SCORES[:, :4])


def test_one_run_has_no_interval():
    with pytest.warns(UserWarning, match="single run"):
        np.testing.assert_equal(aggregate([[0.5, 1.5]])["optimality_gap"], (0.25, np.nan, np.nan))


@pytest.mark.parametrize(
    ("scores", "message"),
    [([1, 2], "For one task"), ([[]], "shape"), ([[1, 2], [3]], "same number"), ([[1, np.nan]], r"\[0, 1\] is nan")],
)
def test_bad_scores(scores, message):
    with pytest.raises(ValueError, match=message):
        aggregate(scores)
