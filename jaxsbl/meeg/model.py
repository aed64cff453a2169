"""MNE's measurement info, forward model and noise covariance as one whitened linear model."""

import warnings
from typing import Any, NamedTuple

import mne
import numpy as np
from mne.forward import compute_orient_prior, is_fixed_orient
from mne.io.constants import FIFF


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
    names = _shared_channels(info, forward, noise_cov)
    grades = info.compensation_grade, forward["info"].compensation_grade
    if None not in grades and grades[0] != grades[1]:
        raise ValueError(
            f"the data has CTF compensation grade {grades[0]}, but the forward model {grades[1]}"
        )
    info = _with_average_reference(info, names)
    whitener, _, colorer = mne.cov.compute_whitener(
        noise_cov, info, names, rank, pca=True, return_colorer=True
    )
    forward, weights = _orient(forward, loose)
    return HeadModel(forward, names, info["projs"], whitener, colorer, weights)


def _shared_channels(info: mne.Info, forward: mne.Forward, noise_cov: mne.Covariance) -> list[str]:
    """The good channels that all three have, in the order of the data."""
    bads = {*info["bads"], *noise_cov["bads"]}
    kinds = {
        name: kind
        for name, kind in zip(info.ch_names, info.get_channel_types(), strict=True)
        if name not in bads and kind != "ref_meg"
    }
    others = {"forward": set(forward["sol"]["row_names"]), "noise_cov": set(noise_cov.ch_names)}
    shared = [name for name in kinds if all(name in known for known in others.values())]
    # Leaving out a whole kind of channel, such as EEG, is a choice and not a mismatch.
    used = {kinds[name] for name in shared} or {"mag", "grad", "eeg"}
    gaps = [
        f"{label} lacks {', '.join(missing)}"
        for label, known in others.items()
        if (missing := [name for name in kinds if kinds[name] in used and name not in known])
    ]
    if not shared:
        raise ValueError(
            f"no good channel of the data is in both forward and noise_cov: {'; '.join(gaps)}"
        )
    if gaps:
        warnings.warn(f"channels of the data are left out: {'; '.join(gaps)}", stacklevel=5)
    return shared


def _with_average_reference(info: mne.Info, names: list[str]) -> mne.Info:
    """With a projector that makes the EEG's reference, whichever it is, irrelevant."""
    referenced = any(proj["kind"] == FIFF.FIFFV_PROJ_ITEM_EEG_AVREF for proj in info["projs"])
    if referenced or "eeg" not in info.get_channel_types(names):
        return info
    silence = mne.EvokedArray(np.zeros((info["nchan"], 1)), info)
    return silence.set_eeg_reference(projection=True, ch_type="eeg").info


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
