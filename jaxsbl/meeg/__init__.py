"""MEG and EEG source imaging on MNE-Python's objects."""

from importlib.util import find_spec

if find_spec("mne") is None:
    raise ImportError("jaxsbl.meeg needs MNE-Python: install it with pip install mne")

from jaxsbl.meeg.beamforming import make_rvm, rvm_covariance
from jaxsbl.meeg.inverse import gamma_map

__all__ = ["gamma_map", "make_rvm", "rvm_covariance"]
