"""Ordinary input in other forms gives the same answer, and bad input a clear error."""

import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.sparse import coo_array, csr_matrix
from scipy.stats import ortho_group

import jaxsbl
from bench.problems import GRID, add_noise, gaussian, line_array, sparse
from jaxsbl import Blocks, Covariance, Newton, Status
from tests import reference

TIGHT = Newton(tol=2e-5)
seeded = settings(max_examples=25, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 2**32)


def problem(seed=0):
    """Small, and of one shape throughout, so that the tests share their compilations."""
    return sparse(np.random.default_rng(seed), 12, 30, 3, 40, 15)


def gamma(dictionary, data, noise, **options):
    fit = jaxsbl.fit(dictionary, data, noise=noise, solver=TIGHT, **options)
    assert fit.converged
    return np.asarray(fit.gamma, float)


def assert_same(actual, expected):
    assert_allclose(actual, expected, atol=1e-3 * np.max(np.abs(expected)))


def outputs(dictionary, data, noise):
    """Every public function's result, brought to the units of a source's amplitude."""
    fit = jaxsbl.fit(dictionary, data, noise=noise, solver=TIGHT)
    posterior = jaxsbl.posterior(dictionary, data, fit)
    beamformers = [
        jaxsbl.mvab(dictionary, data, noise=noise),
        jaxsbl.bartlett(dictionary, data, noise=noise),
        jaxsbl.rvm_nu(dictionary, data, fit),
        jaxsbl.rvm_gamma(dictionary, data, fit),
    ]
    powers = [fit.gamma, posterior.variance, *(b.power for b in beamformers)]
    return [np.asarray(x, float) for x in powers], [
        posterior.mean,
        *(b.apply(data) for b in beamformers),
    ]


def assert_same_outputs(actual, expected, unit=1.0):
    for power, (values, references) in zip((2, 1), zip(actual, expected, strict=True), strict=True):
        for value, wanted in zip(values, references, strict=True):
            assert_same(np.asarray(value, float) / unit**power, wanted)


@pytest.mark.parametrize(("data_unit", "atom_unit"), [(1e-13, 1e-5), (1e12, 1.0), (1e-15, 1e-20)])
@pytest.mark.parametrize("estimated", [False, True])
def test_units(data_unit, atom_unit, estimated):
    dictionary, data, noise = problem()
    noises = (None, None) if estimated else (noise * data_unit**2, noise)
    scaled = outputs(dictionary * atom_unit, data * data_unit, noises[0])
    assert_same_outputs(scaled, outputs(dictionary, data, noises[1]), data_unit / atom_unit)
    assert_allclose(
        jaxsbl.music(dictionary * atom_unit, data * data_unit),
        jaxsbl.music(dictionary, data),
        rtol=1e-2,
    )


@pytest.mark.parametrize(
    ("data_unit", "atom_unit"), [(1e-10, 1e8), (1e12, 1e-10), (1e-19, 1e-19), (1e21, 1e10)]
)
def test_variances_beyond_the_dtype_are_found_or_reported(data_unit, atom_unit):
    """The weak γ underflow, the strong overflow, and then the noise does each."""
    dictionary, data, _ = problem()
    scaled = dictionary * atom_unit, data * data_unit
    assert_same(gamma(*scaled, None) * (atom_unit / data_unit) ** 2, gamma(dictionary, data, None))
    assert jax.jit(jaxsbl.fit)(*scaled, solver=TIGHT).status == Status.OUT_OF_RANGE


def test_sensors_in_different_units(rng):
    dictionary, data, noise = problem()
    noise = noise * reference.sample_covariance(gaussian(rng, (12, 50)))
    units = np.repeat([1e-13, 1e-11, 1e-5], 4)[:, None]
    scaled = outputs(units * dictionary, units * data, units * noise * units.T)
    assert_same_outputs(scaled, outputs(dictionary, data, noise))


@seeded
@given(seeds)
def test_column_norms_and_order(seed):
    dictionary, data, noise = problem(seed)
    rng = np.random.default_rng(seed)
    norms, order = 10 ** rng.uniform(-2, 2, 30), rng.permutation(30)
    changed = gamma(dictionary[:, order] * norms, data, noise)
    assert_same(changed * norms**2, gamma(dictionary, data, noise)[order])


@seeded
@given(seeds, st.booleans())
def test_mixing_or_reordering_sensors_and_snapshots(seed, estimated):
    dictionary, data, noise = problem(seed)
    rng, noise = np.random.default_rng(seed), None if estimated else noise
    expected = gamma(dictionary, data, noise)
    for left in (ortho_group.rvs(12, random_state=rng), rng.permutation(np.eye(12))):
        mixed = left @ data @ ortho_group.rvs(40, random_state=rng)
        assert_same(gamma(left @ dictionary, mixed, noise), expected)


def test_a_projected_noise_covariance_rounded_to_float32(rng):
    dictionary, data, noise = sparse(rng, 64, 100, 3, 200, 10)
    basis = ortho_group.rvs(64, random_state=rng)[:, :58]
    projector = basis @ basis.T
    rounded = (noise * projector).astype(np.float32).astype(float)
    expected = gamma(basis.T @ dictionary, basis.T @ data, noise)
    assert_same(gamma(dictionary, projector @ data, rounded), expected)
    with jax.enable_x64():
        assert_same(gamma(projector @ dictionary, projector @ data, rounded), expected)


@pytest.mark.parametrize("extra", [np.zeros(11), np.eye(11)[4]], ids=["zero", "duplicate"])
def test_a_redundant_channel(extra):
    dictionary, data, noise = problem()
    dictionary, data, expand = dictionary[:11], data[:11], np.vstack([np.eye(11), extra])
    padded = outputs(expand @ dictionary, expand @ data, noise * expand @ expand.T)
    assert_same_outputs(padded, outputs(dictionary, data, noise))


def test_zero_and_duplicate_columns():
    dictionary, data, noise = problem()
    strongest = np.argmax(gamma(dictionary, data, noise))
    dictionary[:, 0] = dictionary[:, 1] = 0
    expected = gamma(dictionary, data, noise)
    dictionary[:, 1] = dictionary[:, strongest]
    powers, courses = outputs(dictionary, data, noise)
    assert all(np.isfinite(x).all() and not x[0].any() for x in powers + courses)
    assert_allclose(powers[0][[1, strongest]].sum(), expected[strongest], rtol=1e-3)


def test_rotated_blocks_of_deficient_rank(rng):
    dictionary, data, noise = problem()
    blocks = dictionary.reshape(12, 10, 3) * [1, 1, 0]
    rotations = ortho_group.rvs(3, 10, random_state=rng)
    rotated = np.einsum("sbi,bij->sbj", blocks, rotations).reshape(12, 30)
    fit = jaxsbl.fit(rotated, data, noise=noise, prior=Blocks(3), solver=TIGHT)
    assert_same(fit.gamma, gamma(blocks.reshape(12, 30), data, noise, prior=Blocks(3)))
    for courses in (
        jaxsbl.posterior(rotated, data, fit).mean,
        jaxsbl.rvm_nu(rotated, data, fit).apply(data),
    ):
        silent = np.einsum("bj,bjt->bt", rotations[:, 2], courses.reshape(10, 3, -1))
        assert np.abs(silent).max() < 1e-4 * np.abs(courses).max()


@pytest.mark.parametrize(("factor", "noise"), [(0, 1.0), (0, 0.0), (0, None), (1, 1e4)])
def test_nothing_to_explain(factor, noise):
    dictionary, data, _ = problem()
    powers, courses = outputs(dictionary, factor * data, noise)
    assert not powers[0].any()
    assert all(np.isfinite(x).all() for x in powers + courses)


def test_containers_and_dtypes(tmp_path):
    dictionary, data, noise = problem()
    scale = 32000 / np.abs(data).max()
    samples, noise = (scale * data).astype(np.int16), noise * scale**2
    expected = gamma(dictionary, samples.astype(float), noise)
    np.save(tmp_path / "dictionary.npy", dictionary)
    mapped = np.load(tmp_path / "dictionary.npy", mmap_mode="r")
    assert_same(gamma(mapped, samples, noise), expected)
    assert_same(gamma(dictionary.tolist(), samples.tolist(), round(noise)), expected)
    assert_same(gamma(dictionary, 1j * samples, noise), expected)


def test_sparse_matrices_and_data_frames():
    dictionary, data, noise = problem()
    dictionary[:, 0], dictionary[:, 1] = dictionary[:, 0] > 0, dictionary[:, 1].round()
    expected = gamma(dictionary, data, noise)
    frame = pd.DataFrame(dictionary).astype({0: bool})
    for form in csr_matrix(dictionary), coo_array(dictionary), frame, frame.convert_dtypes():
        assert_same(gamma(form, pd.DataFrame(data).convert_dtypes(), noise), expected)
    frame = frame.convert_dtypes()
    frame.iloc[3, 1] = pd.NA
    for form in frame, pd.DataFrame(dictionary).astype({0: str}):
        with pytest.raises(ValueError, match="dictionary must be an array of numbers with no miss"):
            jaxsbl.fit(form, data)


@pytest.mark.parametrize("noise", ["true", 0.0])
def test_high_snr_in_single_precision_agrees_or_says_so(rng, noise):
    dictionary = line_array(10, GRID)
    data, level = add_noise(rng, dictionary[:, [100, 102]] @ gaussian(rng, (2, 200), True), 60)
    fit = jax.jit(jaxsbl.fit)(dictionary, data, noise=level if noise == "true" else noise)
    assert fit.converged
    assert reference.optimality(dictionary, data, fit.gamma, fit.noise) < 2e-3
    assert_allclose(fit.gamma[np.array([100, 102])], 1, rtol=0.25)


def test_a_noise_below_the_precision_asks_for_64_bits():
    dictionary, data, _ = problem()
    assert jax.jit(jaxsbl.fit)(dictionary, data, noise=1e-12).status == Status.NEEDS_64_BITS
    assert_allclose(jaxsbl.fit(dictionary, data, noise=1e-12).noise, 1e-12)
    with pytest.warns(jaxsbl.ConvergenceWarning, match="noise=0"):
        assert jaxsbl.fit(dictionary, data, noise=1e-25).status == Status.NEEDS_64_BITS


@pytest.mark.parametrize(("size", "rho"), [(3, 0.0), (3, 0.999), (3, 1.0), (1000, 0.9)])
def test_extreme_blocks(rng, size, rho):
    dictionary, data, noise = sparse(rng, 12, max(30, 3 * size), 3, 40, 15)
    found = gamma(dictionary, data, noise, prior=Blocks(size, np.float32(rho)))
    assert found.any()
    assert reference.optimality(dictionary, data, found, noise, size, rho) < 1e-4


def spoil(array, value):
    array = np.array(array, float)
    array.flat[5] = value
    return array


def bad_arguments():
    dictionary, data, noise = problem()
    covariance = reference.sample_covariance(data)
    return [
        ({"dictionary": spoil(dictionary, np.nan)}, "dictionary must be finite"),
        ({"dictionary": spoil(dictionary, np.inf)}, "dictionary must be finite"),
        ({"dictionary": dictionary[0]}, r"\(30,\)"),
        ({"dictionary": "text"}, "dictionary must be an array"),
        ({"data": spoil(data, np.nan)}, "data must be finite"),
        ({"data": spoil(data, -np.inf)}, "data must be finite"),
        ({"data": data.T}, r"\(12, 30\).*\(40, 12\)"),
        ({"data": data[:, :0]}, r"\(12, 0\)"),
        ({"data": covariance}, r"Covariance\(matrix, snapshots\)"),
        ({"data": Covariance(data, 40)}, r"\(12, 12\), not \(12, 40\)"),
        ({"data": Covariance(spoil(covariance, 0), 40)}, "Hermitian"),
        ({"data": Covariance(covariance - np.eye(12), 40)}, "semidefinite"),
        ({"noise": -noise}, "noise"),
        ({"noise": np.nan}, "noise"),
        ({"noise": np.ones(11)}, r"\(11,\)"),
        ({"noise": spoil(np.eye(12), 0.5)}, "noise"),
        ({"noise": np.ones((12, 12)) - 0.5 * np.eye(12)}, "noise"),
        ({"prior": Blocks(4)}, r"\(12, 30\).* 4"),
        ({"prior": Blocks(3, np.float32(1.01))}, "rho"),
        ({"prior": Blocks(3, np.float32(-1.01))}, "rho"),
        ({"prior": 3}, "Blocks"),
    ]


@pytest.mark.parametrize(("change", "message"), bad_arguments())
def test_bad_input_is_named(change, message):
    arguments = dict(zip(("dictionary", "data", "noise"), problem(), strict=True)) | change
    size = getattr(arguments.get("prior"), "size", 1)
    for function in (jaxsbl.bartlett, jaxsbl.mvab, Newton().init):
        with pytest.raises(ValueError, match=message):
            function(**arguments)
    with pytest.raises(ValueError, match=message):
        jaxsbl.fit(**arguments, solver=TIGHT)
    with pytest.raises(ValueError, match=message):
        jaxsbl.cost(**arguments, gamma=np.ones(30 // size))


@pytest.mark.parametrize(
    "option", [{"solver": "em"}, {"solver": Newton}, {"prune": "yes"}, {"init": np.ones(3)}]
)
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        jaxsbl.fit(*problem()[:2], **option)


def test_a_fit_must_match_its_dictionary():
    dictionary, data, noise = problem()
    fit = jaxsbl.fit(dictionary, data, noise=noise)
    with pytest.raises(ValueError, match=r"fit.gamma.*\(12, 20\)"):
        jaxsbl.posterior(dictionary[:, :20], data, fit)
    with pytest.raises(ValueError, match="gamma"):
        jaxsbl.posterior(dictionary, data, replace(fit, gamma=-fit.gamma))


def test_new_values_do_not_recompile(caplog):
    dictionary, data, noise = problem()
    jaxsbl.fit(dictionary, data, noise=noise)
    with jax.log_compiles():
        for level in np.linspace(0.1, 2, 20):
            jaxsbl.fit(dictionary, data, noise=level, solver=Newton(tol=float(level) / 100))
    assert "Compiling" not in caplog.text


def test_importing_is_light_and_changes_no_setting():
    script = (
        "import sys, jax; before = dict(jax.config.values); import jaxsbl, jaxsbl.doa;"
        "assert all(jax.config.values[name] == before[name] for name in before);"
        "assert not {'matplotlib', 'mne'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.parametrize(("snr", "unit"), [(5, 1.0), (5, 1e-17), (55, 1.0)])
def test_many_snapshots_keep_their_digits(rng, snr, unit):
    dictionary, data, noise = sparse(rng, 6, 12, 2, 5000, snr, True)
    point = np.arange(12) * 0.1 * unit**2, noise * unit**2
    tail = np.linalg.eigh(reference.sample_covariance(data))[1][:, :4]
    outside = np.sum(np.abs(reference.adjoint(tail) @ dictionary) ** 2, axis=0)
    found = np.sum(np.abs(dictionary) ** 2, axis=0) / jaxsbl.music(dictionary, data * unit, 2)
    assert_allclose(found, outside, rtol=0.02)
    expected = reference.cost(dictionary, data * unit, *point)
    assert_allclose(jaxsbl.cost(dictionary, data * unit, *point), expected, rtol=1e-5)
    data[3, 2000] = np.inf
    with pytest.raises(ValueError, match="data must be finite"):
        jaxsbl.music(dictionary, data, 2)
