"""From a recording to a covariance in each frequency bin."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.signal import stft
from numpy.lib.stride_tricks import sliding_window_view

from jaxsbl.linalg import diagonal, entry_point, epsilon, gram, identity_like, safe_divide
from jaxsbl.model.arrays import as_real
from jaxsbl.model.inputs import Covariance
from jaxsbl.model.status import Status, first_fault

# Each bin is loaded by this share of its power: a bin holds a range of frequencies, and no bin
# should outweigh the rest by being nearly free of noise.
_LOADING = 0.01
# The band's amplitude must be this many times the rounding of the largest sample.
_CLEAR_OF_ROUNDING = 100


def bin_covariances(signal: Any, frame: int, first: int, bins: int) -> tuple[Covariance, Array]:
    """The covariances of a run of bins, each scaled to unit power, and a status.

    ``signal`` has shape (sensors, samples). Frames that hold a masked sample are skipped.
    """
    hop = frame - frame // 2
    whole: Any = np.ones((signal.shape[1] - frame) // hop + 1, bool)
    if np.ma.is_masked(signal):
        whole = ~sliding_window_view(signal.mask.any(axis=0), frame)[::hop].any(axis=1)
        if not whole.any():
            raise ValueError(f"the signal's mask leaves no run of {frame} samples for a frame")
        # Filling a gap with the sensor's mean leaves that mean as it is.
        signal = np.where(signal.mask, signal.mean(axis=1, keepdims=True).data, signal.data)
    matrices, status = _covariances(as_real("signal", signal), whole, frame, first, bins)
    # Frames overlap by half, and the window makes neighbouring bins depend on each other.
    return Covariance(matrices, max(1, int(whole.sum()) / 2)), status


@partial(entry_point, static=("frame", "first", "bins"))
def _covariances(
    samples: Array, whole: Array, frame: int, first: int, bins: int
) -> tuple[Array, Array]:
    largest = jnp.abs(samples).max()
    samples = safe_divide(samples - samples.mean(axis=1, keepdims=True), largest)
    spectra = stft(samples, nperseg=frame, boundary=None, padded=False)[2]
    matrices = gram(spectra[:, first : first + bins].swapaxes(0, 1) * whole)
    powers = diagonal(matrices).mean(axis=-1)[:, None, None]
    # White samples of unit power would put 1 / frame in each bin of each frame.
    amplitude = jnp.sqrt(powers.mean() * frame / whole.sum())
    drowned = (largest > 0) & (amplitude < _CLEAR_OF_ROUNDING * epsilon(samples))
    loaded = safe_divide(matrices, powers) + _LOADING * (powers > 0) * identity_like(matrices)
    return loaded, first_fault((drowned, Status.NEEDS_64_BITS))
