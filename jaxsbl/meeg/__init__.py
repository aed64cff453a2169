"""MEG and EEG source imaging on MNE-Python's objects."""

from importlib.util import find_spec

if find_spec("mne") is None:
    raise ImportError("jaxsbl.meeg needs MNE-Python: install it with pip install mne")

from jaxsbl.meeg.inverse import gamma_map, rvm_covariance

__all__ = ["gamma_map", "rvm_covariance"]
