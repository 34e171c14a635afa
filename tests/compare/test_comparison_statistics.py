"""The tests of abundance and state against statsmodels, SciPy, R and simulated truth."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from benchmarks.comparison.bcrxl import compare_published_counts, load_published_counts
from benchmarks.comparison.error_rates import compute_rejection_rate
from benchmarks.comparison.oracles import find_missing_r_packages, run_oracles
from benchmarks.comparison.simulation import Trial, build_two_group_design, simulate_counts, simulate_medians
from dgcytof.stages.comparison.design import Variable, build_design
from dgcytof.stages.comparison.inference import adjust_p_values
from dgcytof.stages.comparison.linear_model import fit_linear_models
from dgcytof.stages.comparison.moderation import moderate_variances
from dgcytof.stages.comparison.state import estimate_state_changes


@given(st.integers(0, 10**6))
def test_least_squares_agree_with_statsmodels(seed):
    from statsmodels.regression.linear_model import WLS

    rng = np.random.default_rng(seed)
    blocks, matrix, response = np.arange(18) // 3, rng.normal(size=(18, 2)), rng.normal(size=18)
    weights = rng.uniform(0.1, 5, 18) * (rng.permutation(18) > 3)
    fit = fit_linear_models(matrix, blocks, response[None], weights[None])
    rows = weights > 0
    indicators = blocks[rows, None] == np.unique(blocks[rows])
    expected = WLS(response[rows], np.hstack([matrix[rows], indicators]), weights[rows]).fit()
    np.testing.assert_allclose(fit.coefficients[0], expected.params[:2], atol=1e-9)
    np.testing.assert_allclose(fit.unscaled_variances[0], expected.normalized_cov_params.diagonal()[:2])
    np.testing.assert_allclose(fit.residuals[0, rows], expected.resid, atol=1e-9)
    assert fit.degrees_of_freedom[0] == expected.df_resid
    assert fit.log_determinant[0] == pytest.approx(-np.linalg.slogdet(expected.normalized_cov_params)[1])


@given(st.lists(st.floats(0, 1), min_size=1, max_size=30))
def test_adjustment_agrees_with_scipy_and_skips_nan(p_values):
    adjusted = adjust_p_values(np.array([np.nan, *p_values]))
    np.testing.assert_allclose(adjusted, [np.nan, *stats.false_discovery_control(p_values)], atol=1e-300)


def test_a_single_test_is_students_t_or_a_regression():
    values, cells = np.random.default_rng(0).normal(size=(1, 12)), np.full((1, 12), 100)
    pair, group = np.divmod(np.arange(12), 2)
    for pairs, run_test in ((None, stats.ttest_ind), (pair, stats.ttest_rel)):
        actual = estimate_state_changes(build_two_group_design(group, pairs), values, cells, 10)
        expected = run_test(values[0, 1::2], values[0, ::2])
        assert actual.p_value.item() == pytest.approx(expected.pvalue)
        assert (actual.ci_low.item(), actual.ci_high.item()) == pytest.approx(expected.confidence_interval())
    ages = np.linspace(20, 75, 12)
    actual = estimate_state_changes(build_design(Variable("age", ages)), values, cells, 10)
    expected = stats.linregress(ages, values[0])
    assert (actual.effect.item(), actual.p_value.item()) == pytest.approx((expected.slope, expected.pvalue))


@pytest.mark.parametrize("group_size", [3, 20])
@pytest.mark.parametrize("simulate", [simulate_counts, simulate_medians])
def test_false_positives_and_intervals_have_their_stated_rates(simulate, group_size):
    rng, p_values, is_covered = np.random.default_rng(1), [], []
    for index in range(24):
        trial = simulate(rng, group_size, bool(index % 2), True)
        estimates, is_null = trial.estimate_changes(), trial.effects == 0
        p_values += estimates.p_value[is_null, 0].tolist()
        is_inside = (estimates.ci_low[:, 0] <= trial.effects) & (trial.effects <= estimates.ci_high[:, 0])
        is_covered += is_inside[np.isfinite(estimates.p_value[:, 0])].tolist()
    margin = 3 * 100 * np.sqrt(0.05 * 0.95 / len(p_values))
    assert compute_rejection_rate(np.array(p_values)) == pytest.approx(5, abs=margin)
    assert 100 * np.mean(is_covered) == pytest.approx(95, abs=margin)


def test_larger_samples_in_one_group_do_not_make_rare_populations_differ():
    rng, group = np.random.default_rng(0), np.arange(40) % 2
    totals = np.where(group, 100_000.0, 10_000.0)
    counts = rng.poisson(1e-4 * rng.lognormal(0, 0.4, (500, 40)) * totals).astype(float)
    assert compute_rejection_rate(Trial(counts, group, None, None, totals).estimate_changes().p_value) < 8


def test_a_population_that_one_group_lacks_is_a_finite_significant_change():
    trial = simulate_counts(np.random.default_rng(0), 3, False, False)
    trial.values[0] = [0, 150, 0, 220, 0, 90]
    trial.values[1] = [0, 0, 0, 12, 0, 0]
    trial.values[2, 0] = np.nan
    estimates = trial.estimate_changes()
    assert 6 < estimates.effect[0, 0] < 12 and estimates.adjusted_p_value[0, 0] < 0.01
    assert np.isnan(estimates.p_value[1, 0])
    assert estimates.sample_count[[0, 2], 0].tolist() == [6, 5]


def test_constant_and_sparse_medians():
    trial = simulate_medians(np.random.default_rng(0), 3, True, False)
    trial.values[0], trial.values[1] = 0, trial.group
    trial.cells[2, 0], trial.cells[3, [0, 2]] = 9, 9
    estimates = trial.estimate_changes()
    assert (estimates.effect[0, 0], estimates.p_value[0, 0]) == (0, 1)
    assert estimates.effect[1, 0] == pytest.approx(1) and estimates.p_value[1, 0] < 0.001
    assert estimates.sample_count[2, 0] == 4 and np.isnan(estimates.p_value[3, 0])


def test_published_counts_give_the_recomputed_directions_and_significance(shared_data):
    assert [row["Tests that agree"] for row in compare_published_counts(shared_data)] == [3] * 8
    _, trial = load_published_counts(shared_data)
    assert (trial._replace(pair=None).estimate_changes().adjusted_p_value > 0.05).all()


@pytest.fixture(scope="module")
def oracles():
    """Trials by name, each with R's answer."""
    if missing := find_missing_r_packages("edgeR", "limma", "lme4", "jsonlite"):
        pytest.skip(f"needs {', '.join(missing)}")
    rng = np.random.default_rng(2)
    trials = {f"counts {index}": simulate_counts(rng, 6, bool(index % 2), True) for index in range(6)}
    trials |= {f"medians {index}": simulate_medians(rng, 4, bool(index % 2), True) for index in range(4)}
    cases = {name: trial.to_oracle_case() for name, trial in trials.items()}
    counts = simulate_counts(rng, 15, False, True)
    trials["glmer"] = counts._replace(values=counts.values[:4])
    donors = np.arange(24) // 3
    values = rng.normal(size=(2, 8))[:, donors] + rng.normal(0, 0.3, (2, 24))
    trials["lmer"] = Trial(values, donors % 2, donors, None, cells=np.full(values.shape, 100))
    cases |= {name: trials[name].to_oracle_case() | {"method": name} for name in ("glmer", "lmer")}
    return dict(zip(cases, zip(trials.values(), run_oracles(list(cases.values())), strict=True), strict=True))


@pytest.mark.parametrize("name", ["medians 0", "medians 1"])
def test_moderation_reproduces_limma(oracles, name):
    trial, expected = oracles[name]
    blocks = np.zeros_like(trial.group) if trial.pair is None else trial.pair
    fit = fit_linear_models(trial.group[:, None], blocks, trial.values, np.ones_like(trial.values))
    variances = (fit.residuals**2).sum(axis=1) / fit.degrees_of_freedom
    variances, degrees_of_freedom = moderate_variances(variances, fit.degrees_of_freedom)
    t_values = fit.coefficients[:, 0] / np.sqrt(variances * fit.unscaled_variances[:, 0])
    np.testing.assert_allclose(2 * stats.t.sf(abs(t_values), degrees_of_freedom), expected["p"], rtol=1e-5)


@pytest.mark.parametrize(("kind", "key"), [("counts", "quasi_p"), ("medians", "weighted_p")])
def test_effects_and_power_match_edger_and_limma(oracles, kind, key):
    rows = [
        (trial.effects, estimates.effect[:, 0], estimates.p_value[:, 0], answer["effect"], answer[key])
        for name, (trial, answer) in oracles.items()
        if name.startswith(kind) and (estimates := trial.estimate_changes())
    ]
    truth, effects, p_values, expected_effects, expected_p_values = np.hstack(rows)
    is_tested = np.isfinite(effects)
    slope = stats.linregress(expected_effects[is_tested], effects[is_tested])
    assert slope.rvalue > 0.97 and slope.slope == pytest.approx(1, abs=0.1)
    assert (p_values[truth != 0] < 0.05).sum() >= 0.9 * (expected_p_values[truth != 0] < 0.05).sum()


def test_abundance_agrees_with_lme4s_poisson_mixed_model(oracles):
    trial, expected = oracles["glmer"]
    # lme4 maximizes a Laplace approximation and adds no prior count, so the effects are close, not equal.
    differences = trial.estimate_changes().effect[:, 0] * np.log(2) - expected["effect"]
    assert (np.abs(differences) < 0.3 * expected["error"]).all()


def test_repeated_samples_of_a_donor_agree_with_lme4s_random_intercept(oracles):
    trial, expected = oracles["lmer"]
    estimates = trial.estimate_changes()
    np.testing.assert_allclose(estimates.effect[:, 0], expected["effect"], rtol=1e-6)
    expected_p_values = 2 * stats.t.sf(abs(expected["effect"] / expected["error"]), 8 - 2)
    np.testing.assert_allclose(estimates.p_value[:, 0], expected_p_values, rtol=1e-3)
