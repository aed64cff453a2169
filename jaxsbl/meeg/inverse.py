"""Sparse source estimates."""

from dataclasses import replace
from typing import Any, NamedTuple

import mne
import numpy as np

from jaxsbl.estimation.result import Fit
from jaxsbl.meeg.checks import plain_array, warn_of_set_aside
from jaxsbl.meeg.confidence import confidence_limits, placed
from jaxsbl.meeg.estimates import Activity
from jaxsbl.meeg.model import HeadModel, given_whitener, head_model
from jaxsbl.meeg.recordings import Measured, measure
from jaxsbl.meeg.search import find_sources
from jaxsbl.meeg.variances import check_alpha, fit_variances, padded_sources, support
from jaxsbl.solvers.newton import Newton


class _Image(NamedTuple):
    activity: Activity
    fit: Fit
    limits: list[dict | None]


def gamma_map(
    evoked: mne.Evoked,
    forward: mne.Forward,
    noise_cov: mne.Covariance | None = None,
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
    noise_cov
        Optional. By default only its shape counts: its level is learned for each sensor type.
    alpha
        The noise's variance after whitening by ``noise_cov``. If it is given, sources stay on the
        vertices and none is pruned. By default the noise is learned, bad channels and artefacts are
        set aside, only significant sources are kept, and those in a volume leave its grid.
    depth, update_mode, pca
        Have no effect. They change the path of MNE's iteration, but not its stationary points.
    tol
        The optimality to reach.
    gammas
        One for each column of the oriented forward model. A source with 0 is left out; the other
        values have no effect.
    return_fit
        Whether to return the `Fit` too, last. Its γ is in (A·m)², at each source's nearest vertex.
        Its noise is a given ``alpha``. Otherwise it is the learned multiple of ``noise_cov``: a
        number, or one for each sensor type in the order of the data. Without ``noise_cov`` it is
        the variance of each channel in use.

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
        model = head_model(evoked.info, forward, noise_cov, loose)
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
            if alpha is None and not model.weights.any():
                raise ValueError("gammas must be positive for at least one source")

        measured, solver = measure(evoked, model.names), Newton(tol, maxit)
        size = model.orientations if xyz_same_gamma else 1
        if alpha is None:
            activity, fit, limits = _learned(evoked, model, measured, noise_cov, rank, size, solver)
        else:
            noise, whitener = (
                check_alpha(alpha, noise_cov),
                given_whitener(model, noise_cov, rank)[0],
            )
            activity, fit, limits = _on_vertices(evoked, model, whitener, noise, size, solver)
        results = [
            activity.dipoles(limits) if return_as_dipoles else activity.estimate(bool(pick_ori))
        ]
        results += [activity.residual()] if return_residual else []
        results += [fit] if return_fit else []
    return tuple(results) if len(results) > 1 else results[0]


def _on_vertices(
    evoked: mne.Evoked,
    model: HeadModel,
    whitener: np.ndarray,
    noise: float,
    size: int,
    solver: Newton,
) -> _Image:
    """The fit of every vertex, under a given noise."""
    data, dictionary = whitener @ evoked.get_data(model.names), model.dictionary(whitener)
    fit = fit_variances(dictionary, data, noise, size, solver, stacklevel=4)
    active = support(dictionary, fit, model.orientations)
    columns = model.columns(active.locations)
    courses = model.weights[columns, None] * active.courses(data)
    positions, gain = model.forward["source_rr"][active.locations], model.gain(columns)
    activity = Activity(evoked, model, whitener, active.locations, positions, gain, courses)
    return _Image(activity, fit, [None] * len(positions))


def _learned(
    evoked: mne.Evoked,
    model: HeadModel,
    measured: Measured,
    noise_cov: mne.Covariance | None,
    rank: Any,
    size: int,
    solver: Newton,
) -> _Image:
    """The fit of the significant sources at their refined positions, under the learned noise."""
    found = find_sources(model, measured, noise_cov, rank)
    warn_of_set_aside(model.names, found.set_aside, stacklevel=3)
    order = np.argsort(found.state.sources.locations, kind="stable")
    locations = found.state.sources.locations[order]
    positions, covariances = (x[order] for x in placed(found, measured.samples))
    fields = found.state.scene.lead_fields.at(locations, positions)[:, 0]
    gain, weights = fields.reshape(-1, len(model.names)).T, model.weights[model.columns(locations)]

    whitener = found.noise_model.whitener(found.noise)
    data = whitener @ evoked.get_data(model.names)
    dictionary = padded_sources(whitener @ gain * weights, model.orientations)
    fit = fit_variances(dictionary, data, 1.0, size, solver, stacklevel=4)
    active = support(dictionary, fit, model.orientations)
    kept, columns = active.locations, model.columns(active.locations)
    courses = weights[columns, None] * active.courses(data)
    activity = Activity(
        evoked, model, whitener, locations[kept], positions[kept], gain[:, columns], courses
    )

    gamma = np.zeros((model.forward["nsource"], model.orientations // size), fit.gamma.dtype)
    np.add.at(gamma, locations, fit.gamma.reshape(-1, gamma.shape[1])[: len(locations)])
    noise, log_det = found.noise_model.report(found.noise), found.noise_model.log_det(found.noise)
    changes: dict[str, Any] = {"gamma": gamma.ravel(), "noise": noise, "cost": fit.cost + log_det}
    fit = replace(fit, **changes)
    deviations = weights[columns] * np.sqrt(active.gamma)
    return _Image(activity, fit, confidence_limits(found, activity, covariances[kept], deviations))
