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
        fit = _fit(model, data, noise, size, solver, prune=alpha is None)
        columns, weighted, covariance = _support(model, fit)
        unexplained = np.linalg.solve(covariance, data)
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
    fit = _fit(model, root * np.sqrt(root.shape[1]), noise, model.orientations, Newton(), False)
    whitened = _support(model, fit)[2]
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
    model: HeadModel, data: np.ndarray, noise: float, size: int, solver: Newton, prune: bool
) -> Fit:
    """Fit whitened data."""
    if not np.isfinite(data).all():
        raise ValueError("the data must be finite on its good channels")
    power = np.sum(data**2) / data.shape[1]
    double = bool(power > _SINGLE_POWER * noise or np.less(solver.tol, _SINGLE_TOL))

    @picks_precision
    def solve() -> Fit:
        inputs = check_inputs(model.dictionary(), data, noise, Blocks(size))
        # This data is never a covariance by mistake, even if it is square and symmetric.
        return fit_inputs(replace(inputs, is_square=False), solver, None, prune, stacklevel=7)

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
