"""MNE's measurement info, forward model and noise covariance as one whitened linear model."""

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

_SENSORS = ("mag", "grad", "csd", *ELECTRODES)
_DERIVATIONS = {FIFF.FIFFV_COIL_EEG_BIPOLAR: "bipolar", FIFF.FIFFV_COIL_EEG_CSD: "CSD"}


class HeadModel(NamedTuple):
    """What takes sources, in A·m, to the channels in use, and those to white noise."""

    forward: mne.Forward
    """In the orientation in use."""
    names: list[str]
    projs: list[mne.Projection]
    whitener: np.ndarray
    """Of shape (rank, channels). It includes the projectors."""
    colorer: np.ndarray
    weights: np.ndarray
    """The prior deviation of each column, relative to the others of its location."""

    @property
    def orientations(self) -> int:
        return 1 if is_fixed_orient(self.forward) else 3

    def gain(self, columns: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The lead fields of some columns, on the channels in use."""
        rows = mne.pick_channels(self.forward["sol"]["row_names"], self.names, ordered=True)
        return self.forward["sol"]["data"][:, columns][rows]

    def dictionary(self, columns: np.ndarray | slice = slice(None)) -> np.ndarray:
        """`gain`, whitened and weighted."""
        whitened = self.whitener @ self.gain(columns)
        whitened *= self.weights[columns]
        return whitened


def head_model(
    info: mne.Info, forward: mne.Forward, noise_cov: mne.Covariance, loose: Any, rank: Any
) -> HeadModel:
    """Match the three by channel name, and orient the sources. None of them is modified."""
    for name, value, kind in (
        ("forward", forward, mne.Forward),
        ("noise_cov", noise_cov, mne.Covariance),
    ):
        if not isinstance(value, kind):
            raise ValueError(f"{name} must be an mne.{kind.__name__}, not {type(value).__name__}")
    plain_array(forward["sol"]["data"], "forward")
    plain_array(noise_cov.data, "noise_cov")
    names = _shared_channels(info, forward, noise_cov)
    grades = info.compensation_grade, forward["info"].compensation_grade
    if None not in grades and grades[0] != grades[1]:
        raise ValueError(
            f"the data has CTF compensation grade {grades[0]}, but the forward model {grades[1]}"
        )
    info = mne.pick_info(info, mne.pick_channels(info.ch_names, names, ordered=True))
    info["projs"].extend(average_references(info))  # pick_info has made a copy.
    whitener, _, colorer = mne.cov.compute_whitener(
        with_noisy_reference(noise_cov, info), info, names, rank, pca=True, return_colorer=True
    )
    # MNE's whitener lets the projected directions through if it is given a rank that counts them.
    directions = projected_directions([*info["projs"], *noise_cov["projs"]], names)
    whitener -= whitener @ directions @ directions.T
    forward, weights = _orient(forward, loose)
    return HeadModel(forward, names, info["projs"], whitener, colorer, weights)


def _shared_channels(info: mne.Info, forward: mne.Forward, noise_cov: mne.Covariance) -> list[str]:
    """The good channels that all three have, in the order of the data."""
    bads = {*info["bads"], *noise_cov["bads"]}
    kinds = {
        name: kind
        for name, kind in zip(info.ch_names, info.get_channel_types(), strict=True)
        if name not in bads and kind in _SENSORS
    }
    others = {"forward": set(forward["sol"]["row_names"]), "noise_cov": set(noise_cov.ch_names)}
    shared = [name for name in kinds if all(name in known for known in others.values())]
    _refuse_derivations(info, shared or list(kinds))
    # Leaving out a whole kind of channel, such as EEG, is a choice and not a mismatch.
    used = {kinds[name] for name in shared} or _SENSORS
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
            f"no good channel of the data is in both forward and noise_cov: {'; '.join(gaps)}"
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
