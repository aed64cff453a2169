"""Sparse source estimates, and the model covariance for MNE's beamformers."""

from copy import deepcopy
from dataclasses import replace
from numbers import Real
from typing import Any

import jax
import mne
import numpy as np

from jaxsbl.estimation.fitting import fit_inputs
from jaxsbl.estimation.result import Fit
from jaxsbl.meeg.checks import plain_array
from jaxsbl.meeg.estimates import Activity
from jaxsbl.meeg.model import HeadModel, head_model
from jaxsbl.model.inputs import check_inputs
from jaxsbl.model.precision import picks_precision
from jaxsbl.model.priors import Blocks
from jaxsbl.solvers.newton import Newton

# Data is padded to this many columns or else to a square, so that windows share their compilation.
_COLUMNS = 64
_PROBES = 500
# Single precision serves up to this whitened power over the noise, and down to this tolerance.
_SINGLE_POWER, _SINGLE_TOL = 1e5, 1e-4


def gamma_map(
    evoked: mne.Evoked,
    forward: mne.Forward,
    noise_cov: mne.Covariance,
    alpha: float | None = None,
    loose: float | str | dict = "auto",
    depth: float | dict | None = 0.8,
    xyz_same_gamma: bool = True,
    maxit: int = 10_000,
    tol: float = 1e-3,
    update_mode: int = 1,
    gammas: np.ndarray | None = None,
    pca: bool = True,
    return_residual: bool = False,
    return_as_dipoles: bool = False,
    rank: Any = None,
    pick_ori: str | None = None,
    verbose: Any = None,
    *,
    return_fit: bool = False,
) -> Any:
    """``mne.inverse_sparse.gamma_map``, solved by `Newton`. Only the differences are listed here.

    Parameters
    ----------
    alpha
        The noise's variance after whitening. By default it is 1 / ``evoked.nave``, and only
        significant sources are kept, judged by the number of independent samples in the data.
    depth, update_mode, pca
        Have no effect. They change the path of MNE's iteration, but not its stationary points.
    tol
        The optimality to reach.
    gammas
        One for each column of the oriented forward model. A source with 0 is left out; the other
        values have no effect.
    return_fit
        Whether to return the `Fit` too, last. Its γ is in (A·m)², and its noise is ``alpha``.

    Returns
    -------
    estimate or list of mne.Dipole
        In A·m, and empty if nothing is found. It is followed by the residual and the fit, if asked.
    """
    if not isinstance(evoked, mne.Evoked):
        raise ValueError(f"evoked must be an mne.Evoked, not {type(evoked).__name__}")
    if pick_ori not in (None, "vector"):
        raise ValueError(f'pick_ori must be None or "vector", not {pick_ori!r}')
    with mne.use_log_level(verbose):
        model = head_model(evoked.info, forward, noise_cov, loose, rank)
        if pick_ori and model.orientations == 1:
            raise ValueError('pick_ori="vector" needs loose or free orientations')
        if gammas is not None:
            if np.shape(gammas) != model.weights.shape:
                raise ValueError(
                    f"gammas must have shape {model.weights.shape}, not {np.shape(gammas)}"
                )
            if np.isnan(gammas).any():
                raise ValueError("gammas must not contain NaN")
            model = model._replace(weights=model.weights * (plain_array(gammas, "gammas") > 0))

        data = model.whitener @ plain_array(evoked.get_data(model.names), "the data")
        noise = _check_alpha(alpha, evoked.nave)
        size, solver = model.orientations if xyz_same_gamma else 1, Newton(tol, maxit)
        root = data / np.sqrt(data.shape[1])
        independent = None if alpha is not None else _independent_samples(model, data)
        while True:
            fit = replace(
                _fit(model, root, noise, size, solver, independent), snapshots=len(data.T)
            )
            columns, weighted, covariance = _support(model, fit)
            unexplained = np.linalg.solve(covariance, data)
            # Strong, slow sources make the data look less independent than its noise is.
            if independent is None or _independent_samples(model, unexplained) < 3 * independent:
                break
            independent = _independent_samples(model, unexplained)

        courses = model.weights[columns, None] * (weighted.T @ unexplained)
        activity = Activity(evoked, model, columns, courses)
        results = [activity.dipoles() if return_as_dipoles else activity.estimate(bool(pick_ori))]
        results += [activity.residual()] if return_residual else []
        results += [fit] if return_fit else []
    return tuple(results) if len(results) > 1 else results[0]


def rvm_covariance(
    inst: mne.Evoked | mne.BaseEpochs | mne.io.BaseRaw,
    forward: mne.Forward,
    noise_cov: mne.Covariance,
    alpha: float | None = None,
    *,
    loose: float | str | dict | None = None,
    rank: Any = None,
    verbose: Any = None,
) -> mne.Covariance:
    """The covariance that the data would have were its sources uncorrelated, for ``make_lcmv``.

    Parameters
    ----------
    inst
        The data, cropped to the times of interest.
    alpha
        The noise's variance after whitening: by default 1, or 1 / ``nave`` for an average.
    loose, rank, verbose
        As for `gamma_map`, but that orientations are free unless the forward model's are fixed.
    """
    if not isinstance(inst, mne.Evoked | mne.BaseEpochs | mne.io.BaseRaw):
        raise ValueError(f"inst must be evoked, epoched or raw data, not {type(inst).__name__}")
    if loose is None:
        fixed = isinstance(forward, mne.Forward) and mne.forward.is_fixed_orient(forward)
        loose = 0.0 if fixed else 1.0
    with mne.use_log_level(verbose):
        model = head_model(inst.info, forward, noise_cov, loose, rank)
        root, samples = _whitened_root(inst, model)
    noise = _check_alpha(alpha, getattr(inst, "nave", 1))
    whitened = _support(model, _fit(model, root, noise, model.orientations, Newton(), None))[2]
    matrix = model.colorer @ whitened @ model.colorer.T
    return mne.Covariance((matrix + matrix.T) / 2, model.names, [], deepcopy(model.projs), samples)


def _whitened_root(inst: Any, model: HeadModel) -> tuple[np.ndarray, int]:
    """A root of the whitened data's covariance, and the number of samples."""
    if isinstance(inst, mne.io.BaseRaw):
        # One sample shows whether the data is complex or a masked array, without loading it all.
        first = inst.get_data(model.names, stop=1)
        plain_array(inst.get_data(model.names) if np.ma.isMaskedArray(first) else first, "the data")
        measured = mne.compute_raw_covariance(inst, picks=model.names, reject_by_annotation=True)
        order = mne.pick_channels(measured.ch_names, model.names, ordered=True)
        matrix = model.whitener @ measured.data[np.ix_(order, order)] @ model.whitener.T
        values, vectors = np.linalg.eigh(matrix)
        return vectors * np.sqrt(values.clip(0)), measured.nfree
    # Reading epochs that are not loaded yet drops the bad ones from the object itself.
    inst = inst if inst.preload else inst.copy()
    data = model.whitener @ plain_array(inst.get_data(model.names), "the data")
    data = np.hstack(data) if data.ndim == 3 else data
    return data / np.sqrt(data.shape[1]), data.shape[1]


def _check_alpha(alpha: float | None, averages: float) -> float:
    if alpha is not None and not (isinstance(alpha, Real) and 0 <= alpha < np.inf):
        raise ValueError(f"alpha must be a non-negative number or None, not {alpha!r}")
    return 1 / averages if alpha is None else float(alpha)


def _fit(
    model: HeadModel,
    root: np.ndarray,
    noise: float,
    size: int,
    solver: Newton,
    independent: float | None,
) -> Fit:
    """Fit a root of the whitened covariance, and prune if told the independent samples."""
    if not np.isfinite(root).all():
        raise ValueError("the data must be finite on its good channels")
    if root.shape[1] > len(root):
        root = np.linalg.qr(root.T).R.T
    columns = min(len(root), _COLUMNS) if root.shape[1] <= _COLUMNS else len(root)
    double = bool(np.sum(root**2) > _SINGLE_POWER * noise or np.less(solver.tol, _SINGLE_TOL))
    # A reflection keeps a diagonal root from passing for a bare covariance.
    data = np.pad(root, ((0, 0), (0, columns - root.shape[1])))[:, ::-1] * np.sqrt(columns)

    @picks_precision
    def solve() -> Fit:
        inputs = check_inputs(model.dictionary(), data, noise, Blocks(size))
        inputs = replace(inputs, independence=(independent or columns) / columns)
        return fit_inputs(inputs, solver, None, independent is not None, stacklevel=7)

    # Where single precision is sure to fall short, this spares compiling it.
    with jax.enable_x64(double):
        return jax.device_get(solve())


def _support(model: HeadModel, fit: Fit) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The columns of the active locations, their atoms times γ, and the whitened Σ.

    The support's size changes from fit to fit, so NumPy is quicker here than compiling.
    """
    gamma = np.repeat(np.asarray(fit.gamma, float), fit.block_size)
    active = gamma.reshape(-1, model.orientations).any(axis=1)
    columns = np.flatnonzero(active.repeat(model.orientations))
    atoms = model.dictionary(columns)
    weighted = atoms * gamma[columns]
    return columns, weighted, weighted @ atoms.T + float(fit.noise) * np.eye(len(atoms))


def _independent_samples(model: HeadModel, data: np.ndarray) -> float:
    """How many independent samples would estimate a source's variance as well as ``data`` does.

    It is measured along lead fields, where the brain's own slow background lies.
    """
    samples = data.shape[1]
    probes = np.linspace(0, len(model.weights) - 1, _PROBES).astype(int)
    data = model.dictionary(probes).T @ data
    norms = np.linalg.norm(data, axis=1, keepdims=True)
    rows = data / np.where(norms > 0, norms, 1)
    spectrum = np.mean(np.abs(np.fft.rfft(rows, 2 * samples)) ** 2, axis=0)
    lags = np.fft.irfft(spectrum)[:samples]
    pairs = samples - np.arange(samples)
    correlations = lags / pairs / (lags[0] / samples or 1)
    return max(1.0, samples**2 / max(samples, 2 * np.sum(pairs * correlations**2) - samples))
