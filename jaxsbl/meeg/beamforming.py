"""Wipf and Nagarajan's RVM-ν beamformer in MNE's form, and its covariance for MNE's own."""

from copy import deepcopy
from typing import Any, NamedTuple

import mne
import numpy as np
from mne.forward import is_fixed_orient
from mne.io.constants import FIFF
from mne.time_frequency import CrossSpectralDensity

from jaxsbl.meeg import conditions
from jaxsbl.meeg.checks import warn_of_set_aside
from jaxsbl.meeg.filters import NORMS, ORIENTATIONS, Filters, design_filters
from jaxsbl.meeg.model import HeadModel, given_whitener, head_model
from jaxsbl.meeg.recordings import Measured, measure, shortened
from jaxsbl.meeg.references import electrode_types
from jaxsbl.meeg.search import find_sources
from jaxsbl.meeg.variances import check_alpha, fit_variances, padded_sources, support
from jaxsbl.solvers.newton import Newton


class _Designed(NamedTuple):
    filters: Filters
    whitener: np.ndarray
    set_aside: np.ndarray


def make_rvm(
    inst: Any,
    forward: mne.Forward,
    noise_cov: mne.Covariance | CrossSpectralDensity | None = None,
    *,
    pick_ori: str | None = None,
    weight_norm: str | None = "unit-noise-gain-invariant",
    rank: Any = None,
    info: mne.Info | None = None,
    verbose: Any = None,
) -> mne.beamformer.Beamformer:
    """The RVM-ν beamformer, in which correlated sources do not cancel each other.

    It is LCMV on the covariance that the data would have were its sources uncorrelated. The sources
    and the noise are learned as `gamma_map` learns them by default.

    Parameters
    ----------
    inst
        Evoked, epoched or raw data, cropped to the times of interest; a data ``Covariance``; a
        ``CrossSpectralDensity``, which gets a filter for each frequency; or a list of conditions
        that share their sources, which get one filter.
    noise_cov
        Optional, and only its shape counts. A ``CrossSpectralDensity`` is averaged over frequency.
    pick_ori
        As for ``make_lcmv``: None, "vector", "normal" or "max-power".
    weight_norm
        As for ``make_lcmv``. By default the learned noise gives each output a variance of 1. With
        None the gain is 1, and the outputs are in A·m.
    rank, verbose
        As for `gamma_map`.
    info
        The channels of a covariance or a cross-spectral density: by default, those of ``forward``.

    Returns
    -------
    mne.beamformer.Beamformer
        For ``apply_lcmv`` and its kin or, from a cross-spectral density, for the DICS functions.
    """
    for name, value, choices in (
        ("pick_ori", pick_ori, ORIENTATIONS),
        ("weight_norm", weight_norm, NORMS),
    ):
        if value not in choices:
            raise ValueError(f"{name} must be one of {choices}, not {value!r}")
    insts = conditions.as_list(inst)
    with mne.use_log_level(verbose):
        if isinstance(noise_cov, CrossSpectralDensity):
            noise_cov = conditions.at_frequency(
                noise_cov.mean() if len(noise_cov) > 1 else noise_cov, 0
            )
        loose = _own_orientation(forward)
        info = conditions.shared_info(insts, forward, info)
        model = head_model(info, forward, noise_cov, loose)
        if pick_ori and model.orientations == 1:
            raise ValueError(f"pick_ori={pick_ori!r} needs a forward model with free orientations")
        if pick_ori == "normal" and not forward["surf_ori"]:
            raise ValueError('pick_ori="normal" needs mne.convert_forward_solution(surf_ori=True)')
        designs = [
            _design(model, measured, noise_cov, rank, pick_ori, weight_norm)
            for measured in conditions.measure_all(insts, model.names)
        ]
        warn_of_set_aside(model.names, np.any([x.set_aside for x in designs], axis=0), stacklevel=2)
        shared = _shared_entries(model, info) | {
            "pick_ori": pick_ori,
            "weight_norm": weight_norm,
            "is_free_ori": model.orientations == 3 and pick_ori in (None, "vector"),
        }
    if not isinstance(insts[0], CrossSpectralDensity):
        (weights, axes), whitener, _ = designs[0]
        own = {"kind": "LCMV", "rank": len(whitener), "max_power_ori": axes}
        return mne.beamformer.Beamformer(shared | own, weights=weights, whitener=whitener)
    # MNE has one whitener for all frequencies, so each frequency's own goes into its weights.
    return mne.beamformer.Beamformer(
        shared,
        kind="DICS",
        csd=insts[0].copy().pick_channels(model.names, ordered=True),
        weights=np.array([x.filters.weights @ x.whitener for x in designs]),
        whitener=np.eye(len(model.names)),
        max_power_ori=np.array([x.filters.axes for x in designs])
        if pick_ori == "max-power"
        else None,
    )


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

    Its noise is ``alpha`` times ``noise_cov``, as ``make_lcmv`` will assume. `make_rvm` learns it.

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
    if noise_cov is None:
        raise ValueError("noise_cov must be an mne.Covariance: without one, use make_rvm")
    noise = check_alpha(1 / getattr(inst, "nave", 1) if alpha is None else alpha, noise_cov)
    with mne.use_log_level(verbose):
        loose = _own_orientation(forward) if loose is None else loose
        model = head_model(inst.info, forward, noise_cov, loose)
        whitener, colorer = given_whitener(model, noise_cov, rank)
        measured = measure(inst, model.names)
    dictionary = model.dictionary(whitener)
    data = whitener @ measured.root * np.sqrt(measured.root.shape[1])
    fit = fit_variances(dictionary, data, noise, model.orientations, Newton(), stacklevel=3)
    matrix = colorer @ support(dictionary, fit, model.orientations).covariance @ colorer.T
    projs = deepcopy(model.info["projs"])
    return mne.Covariance((matrix + matrix.T) / 2, model.names, [], projs, measured.samples)


def _own_orientation(forward: mne.Forward) -> float:
    """The value of ``loose`` that leaves a forward model as it is."""
    return 0.0 if isinstance(forward, mne.Forward) and is_fixed_orient(forward) else 1.0


def _design(
    model: HeadModel,
    measured: Measured,
    noise_cov: mne.Covariance | None,
    rank: Any,
    pick_ori: str | None,
    weight_norm: str | None,
) -> _Designed:
    found = find_sources(model, measured, noise_cov, rank)
    whitener = found.noise_model.whitener(found.noise)
    dictionary, root = model.dictionary(whitener), whitener @ shortened(measured.root)
    data = root * np.sqrt(root.shape[1])
    # Σ gets each source at its nearest vertex. At its refined position, or shared among several
    # vertices as in a fit of the whole grid, it would be interference to that vertex's own filter.
    columns = model.columns(np.unique(found.state.sources.locations))
    part = padded_sources(dictionary[:, columns], model.orientations)
    fit = fit_variances(part, data, 1.0, model.orientations, Newton(), stacklevel=5)
    covariance = support(part, fit, model.orientations).covariance
    fields = dictionary.T.reshape(-1, model.orientations, len(whitener))
    filters = design_filters(fields, covariance, root, pick_ori, weight_norm)
    return _Designed(filters, whitener, found.set_aside)


def _shared_entries(model: HeadModel, info: mne.Info) -> dict[str, Any]:
    """What MNE's functions read from a beamformer, apart from its filters."""
    spaces, projs = model.forward["src"], info["projs"]
    # MNE refuses data whose projectors are not the filter's. It also refuses electrodes with no
    # average reference, so if the user has yet to add that, the first check must be off.
    is_referenced = any(proj["kind"] == FIFF.FIFFV_PROJ_ITEM_EEG_AVREF for proj in projs)
    is_final = is_referenced or not len(electrode_types(model.info))
    plain = mne.create_info(model.names, 1.0, model.info.get_channel_types())
    identity = mne.EvokedArray(np.eye(len(model.names)), plain)
    inactive = [mne.Projection(**{**deepcopy(proj), "active": False}) for proj in projs]
    return {
        "ch_names": list(model.names),
        "proj": identity.add_proj(inactive).apply_proj().data,
        "is_ssp": bool(projs) and is_final,
        "vertices": [space["vertno"].copy() for space in spaces],
        "n_sources": model.forward["nsource"],
        "src_type": spaces.kind,
        "source_nn": model.forward["source_nn"].copy(),
        "subject": spaces[0].get("subject_his_id"),
        "inversion": "matrix",
    }
