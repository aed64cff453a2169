"""MNE's measurement info, forward model and noise covariance, matched by channel."""

import warnings
from typing import Any, NamedTuple

import mne
import numpy as np
from mne.forward import compute_orient_prior, is_fixed_orient
from mne.io.constants import FIFF

from jaxsbl.meeg.checks import plain_array
from jaxsbl.meeg.references import (
    ELECTRODES,
    average_references,
    projected_directions,
    with_noisy_reference,
)

SENSORS = ("mag", "grad", "csd", *ELECTRODES)
_DERIVATIONS = {FIFF.FIFFV_COIL_EEG_BIPOLAR: "bipolar", FIFF.FIFFV_COIL_EEG_CSD: "CSD"}


class HeadModel(NamedTuple):
    """What takes sources, in A·m, to the channels in use."""

    forward: mne.Forward
    """In the orientation in use."""
    info: mne.Info
    """Of the channels in use, with an average reference added for each electrode type."""
    rows: np.ndarray
    """Of those channels in the forward model."""
    weights: np.ndarray
    """The prior deviation of each column, relative to the others of its location."""

    @property
    def names(self) -> list[str]:
        return self.info.ch_names

    @property
    def orientations(self) -> int:
        return 1 if is_fixed_orient(self.forward) else 3

    def columns(self, locations: np.ndarray) -> np.ndarray:
        """The forward model's columns for every orientation of some locations."""
        return (self.orientations * locations[:, None] + np.arange(self.orientations)).ravel()

    def gain(self, columns: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The lead fields of some columns, on the channels in use."""
        return self.forward["sol"]["data"][:, columns][self.rows]

    def dictionary(self, whitener: np.ndarray) -> np.ndarray:
        """Every lead field, whitened and weighted."""
        whitened = whitener @ self.gain()
        whitened *= self.weights
        return whitened


def head_model(
    info: mne.Info, forward: mne.Forward, noise_cov: mne.Covariance | None, loose: Any
) -> HeadModel:
    """Match the three by channel name, and orient the sources. None of them is modified."""
    if not isinstance(forward, mne.Forward):
        raise ValueError(f"forward must be an mne.Forward, not {type(forward).__name__}")
    gain = plain_array(forward["sol"]["data"], "forward")
    if noise_cov is not None:
        if not isinstance(noise_cov, mne.Covariance):
            raise ValueError(f"noise_cov must be an mne.Covariance, not {type(noise_cov).__name__}")
        plain_array(noise_cov.data, "noise_cov")
    names = _shared_channels(info, forward, noise_cov)
    grades = info.compensation_grade, forward["info"].compensation_grade
    if None not in grades and grades[0] != grades[1]:
        raise ValueError(
            f"the data has CTF compensation grade {grades[0]}, but the forward model {grades[1]}"
        )
    info = mne.pick_info(info, mne.pick_channels(info.ch_names, names, ordered=True))
    info["projs"].extend(average_references(info))  # pick_info has made a copy.
    rows = mne.pick_channels(forward["sol"]["row_names"], names, ordered=True)
    if not np.isfinite(gain.sum(axis=1)[rows]).all():
        raise ValueError("forward must be finite on the good channels")
    forward, weights = _orient(forward, loose)
    return HeadModel(forward, info, rows, weights)


def given_whitener(
    model: HeadModel, noise_cov: mne.Covariance, rank: Any
) -> tuple[np.ndarray, np.ndarray]:
    """MNE's whitener, of shape (rank, channels), with the projectors; and the colorer."""
    info, names = model.info, model.names
    whitener, _, colorer = mne.cov.compute_whitener(
        with_noisy_reference(noise_cov, info), info, names, rank, pca=True, return_colorer=True
    )
    # MNE's whitener lets the projected directions through if it is given a rank that counts them.
    directions = projected_directions([*info["projs"], *noise_cov["projs"]], names)
    return whitener - whitener @ directions @ directions.T, colorer


def _shared_channels(
    info: mne.Info, forward: mne.Forward, noise_cov: mne.Covariance | None
) -> list[str]:
    """The good channels that all three have, in the order of the data."""
    bads = {*info["bads"], *(() if noise_cov is None else noise_cov["bads"])}
    kinds = {
        name: kind
        for name, kind in zip(info.ch_names, info.get_channel_types(), strict=True)
        if name not in bads and kind in SENSORS
    }
    others = {"forward": set(forward["sol"]["row_names"])}
    if noise_cov is not None:
        others["noise_cov"] = set(noise_cov.ch_names)
    shared = [name for name in kinds if all(name in known for known in others.values())]
    _refuse_derivations(info, shared or list(kinds))
    # Leaving out a whole kind of channel, such as EEG, is a choice and not a mismatch.
    used = {kinds[name] for name in shared} or SENSORS
    gaps = [
        f"{label} lacks {', '.join(missing)}"
        for label, known in others.items()
        if (missing := [name for name in kinds if kinds[name] in used and name not in known])
    ]
    for kind in ELECTRODES:
        if len(alone := [name for name in shared if kinds[name] == kind]) == 1:
            shared.remove(alone[0])
            gaps.append(f"{alone[0]} is the only {kind} electrode, so its reference is unknown")
    if not shared:
        raise ValueError(
            f"no good channel of the data is in {' and '.join(others)}: {'; '.join(gaps)}"
        )
    if gaps:
        warnings.warn(f"channels of the data are left out: {'; '.join(gaps)}", stacklevel=4)
    return shared


def _refuse_derivations(info: mne.Info, names: list[str]) -> None:
    for channel in info["chs"]:
        if channel["coil_type"] in _DERIVATIONS and channel["ch_name"] in names:
            raise ValueError(
                f"{channel['ch_name']} is a {_DERIVATIONS[channel['coil_type']]} channel, but a "
                "forward model gives the potentials of single electrodes: pass the data from "
                "before that transform, or drop such channels"
            )


def _orient(forward: mne.Forward, loose: Any) -> tuple[mne.Forward, np.ndarray]:
    """The forward model in the orientation that ``loose`` asks for, and `HeadModel.weights`."""
    if isinstance(loose, str) and loose == "auto":
        loose = (
            0.0 if is_fixed_orient(forward) else 0.2 if forward["src"].kind == "surface" else 1.0
        )
    values = np.array(list(loose.values()) if isinstance(loose, dict) else [loose], float)
    if not is_fixed_orient(forward) and values.min() < 1:
        forward = mne.convert_forward_solution(
            forward, surf_ori=True, force_fixed=not values.any(), use_cps=True
        )
    return forward, np.sqrt(compute_orient_prior(forward, loose))
