"""Conditions that share their sources, in any of MNE's containers, as one recording."""

import warnings
from copy import deepcopy
from typing import Any

import mne
import numpy as np
from mne.time_frequency import CrossSpectralDensity

from jaxsbl.meeg.model import SENSORS
from jaxsbl.meeg.recordings import Measured, correlation_of, measure

_WITH_INFO = mne.Evoked, mne.BaseEpochs, mne.io.BaseRaw


def as_list(inst: Any) -> list:
    insts = list(inst) if isinstance(inst, list | tuple) else [inst]
    if not insts:
        raise ValueError("inst must hold at least one condition")
    for each in insts:
        if not isinstance(each, (*_WITH_INFO, mne.Covariance, CrossSpectralDensity)):
            raise ValueError(
                "inst must be Evoked, Epochs, Raw, a Covariance, a CrossSpectralDensity or a list "
                f"of those, not {type(each).__name__}"
            )
    if len({_frequencies(each) for each in insts}) > 1:
        raise ValueError("the conditions must all be in time, or all have the same frequencies")
    return insts


def shared_info(insts: list, forward: mne.Forward, info: mne.Info | None) -> mne.Info:
    """The first condition's channels, with the bad channels and the projectors of every one."""
    if info is not None and not isinstance(info, mne.Info):
        raise ValueError(f"info must be an mne.Info, not {type(info).__name__}")
    infos = [
        each.info if isinstance(each, _WITH_INFO) else _info_of(each, forward, info)
        for each in insts
    ]
    shared = infos[0].copy()
    bads = {name for each in infos for name in each["bads"]}
    for number, other in enumerate(infos[1:], 1):
        differing = (_data_channels(shared) ^ _data_channels(other)) - bads
        if differing:
            raise ValueError(f"conditions 0 and {number} differ in {', '.join(sorted(differing))}")
        if other.compensation_grade != shared.compensation_grade:
            raise ValueError(f"conditions 0 and {number} differ in their CTF compensation grade")
        shared["projs"].extend(deepcopy([x for x in other["projs"] if x not in shared["projs"]]))
    shared["bads"] = [name for name in shared.ch_names if name in bads]
    return shared


def measure_all(insts: list, names: list[str]) -> list[Measured]:
    """The pooled conditions: at each frequency, if they are cross-spectral densities."""
    if not isinstance(insts[0], CrossSpectralDensity):
        return [_pooled([measure(each, names) for each in insts], insts)]
    return [
        _pooled([measure(at_frequency(each, index), names) for each in insts], insts)
        for index in range(len(insts[0]))
    ]


def at_frequency(csd: CrossSpectralDensity, index: int) -> mne.Covariance:
    """The real part, which is all that sources with real lead fields need of a cross-spectrum."""
    matrix = csd.get_data(index=index).real
    # The number of epochs and tapers is not recorded. A rank far below full suggests that it is
    # low, and must not be taken for directions that preprocessing has removed.
    rank = np.linalg.matrix_rank(
        np.nan_to_num(correlation_of(matrix)[0]), hermitian=True, rtol=1e-10
    )
    return mne.Covariance(matrix, csd.ch_names, [], csd.projs, rank * (rank < 0.75 * len(matrix)))


def _pooled(measured: list[Measured], insts: list) -> Measured:
    """Each sample counts in proportion to the trials that were averaged in it."""
    if len(measured) == 1:
        return measured[0]
    samples = np.array([each.samples for each in measured], float)
    weights = np.array([getattr(each, "nave", 1) for each in insts], float)
    weights *= samples if np.isfinite(samples).all() else 1
    shares = np.sqrt(weights / weights.sum())
    root = np.hstack([share * each.root for share, each in zip(shares, measured, strict=True)])
    return Measured(root, samples.sum())


def _frequencies(inst: Any) -> tuple | None:
    is_spectral = isinstance(inst, CrossSpectralDensity)
    return tuple(np.mean(band) for band in inst.frequencies) if is_spectral else None


def _data_channels(info: mne.Info) -> set[str]:
    kinds = zip(info.ch_names, info.get_channel_types(), strict=True)
    return {name for name, kind in kinds if kind in SENSORS}


def _info_of(inst: Any, forward: mne.Forward, info: mne.Info | None) -> mne.Info:
    """An info for a covariance or a cross-spectrum, which know only their channels' names."""
    if not isinstance(forward, mne.Forward):
        raise ValueError(f"forward must be an mne.Forward, not {type(forward).__name__}")
    known = forward["info"] if info is None else info
    channels = {channel["ch_name"]: channel for channel in known["chs"]}
    names = [name for name in inst.ch_names if name in channels]
    if not names:
        raise ValueError(
            f"forward and info lack all the data's channels, such as {inst.ch_names[0]}"
        )
    # Leaving out a whole kind of channel is a choice. With no types known, many missing channels
    # whose names begin as no other does are taken for that.
    missing = [name for name in inst.ch_names if name not in channels]
    is_a_kind = len(missing) >= 8 and {x[:3] for x in missing}.isdisjoint(x[:3] for x in names)
    if missing and not is_a_kind:
        label = "forward" if info is None else "info"
        warnings.warn(
            f"channels of the data are left out: {label} lacks {', '.join(missing)}", stacklevel=5
        )
    kinds = dict(zip(known.ch_names, known.get_channel_types(), strict=True))
    made = mne.create_info(names, 1.0, [kinds[name] for name in names])
    for channel in made["chs"]:
        channel["coil_type"] = channels[channel["ch_name"]]["coil_type"]
    is_covariance = isinstance(inst, mne.Covariance)
    own_bads, projs = (inst["bads"], inst["projs"]) if is_covariance else ([], inst.projs)
    made["bads"] = [name for name in names if name in (*own_bads, *known["bads"])]
    made["projs"].extend(deepcopy(projs if info is None else info["projs"]))
    return made
