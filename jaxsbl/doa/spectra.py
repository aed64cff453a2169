"""From a recording to the coherence of its channels in each frequency bin.

The same code runs in NumPy on a known recording, a piece at a time, so that no length is compiled
and none is held in memory; and in JAX on a traced one.
"""

import mmap
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxsbl.linalg import gram, is_traced
from jaxsbl.model.inputs import Covariance
from jaxsbl.model.masks import filled
from jaxsbl.model.status import Status

# Each bin is loaded by this share of its power, so that none outweighs the rest by being nearly
# free of noise.
_LOADING = 0.01
# The band's amplitude must be this many times the rounding of the largest sample.
_CLEAR_OF_ROUNDING = 100
# The samples of all channels in one piece.
_PIECE = 2**16


def bin_coherences(
    signal: Any, measured: np.ndarray, frame: int, bins: np.ndarray
) -> tuple[Covariance, Any]:
    """Of a signal of shape (sensors, samples), in some bins of Hann frames that overlap by half.

    Scaling each channel in each bin removes any difference between the sensors' gains. Also
    returns a status.
    """
    xp: Any = jnp if is_traced(signal) else np
    if xp is np:
        matrices, frames, status = _sum_in_pieces(signal, measured, frame, bins)
    else:
        matrices, frames, status = _sum_traced(signal, frame, bins)
    powers = xp.diagonal(matrices, axis1=1, axis2=2).real
    scales = (powers > 0) * xp.where(powers > 0, powers, 1) ** -0.5
    coherence = matrices * scales[..., None] * scales[:, None]
    loading = _LOADING * (powers > 0)[..., None] * np.eye(len(signal), dtype=bool)
    # Frames overlap by half, and the window makes neighbouring bins depend on each other.
    return Covariance(coherence + loading, max(1, frames / 2)), status


def blur_of(positions: Any) -> Any:
    """`Scene.blur`, from positions in units of the distance that a wave travels in one frame."""
    # A Hann window passes frequencies whose variance about a bin's own is a third of a bin squared.
    spread = ((positions - positions.mean(axis=0)) ** 2).sum(axis=1).mean()
    return (2 * np.pi) ** 2 / 3 * spread


def _transform(xp: Any, samples: Any, frame: int, bins: np.ndarray) -> Any:
    """The spectra of every whole frame, of shape (bins, sensors, frames)."""
    # Unlike indexing, take leaves each frame contiguous, which makes all that follows faster.
    frames = xp.take(samples, _frame_indices(samples.shape[1], frame), axis=1)
    frames = (frames - frames.mean(axis=-1, keepdims=True)) * np.hanning(frame + 1)[:-1]
    spectra = xp.fft.fft(frames) if xp.iscomplexobj(frames) else xp.fft.rfft(frames)
    return xp.moveaxis(spectra[..., bins], -1, 0)


def _hop(frame: int) -> int:
    return frame - frame // 2


def _frame_indices(length: int, frame: int) -> np.ndarray:
    return np.arange(0, length - frame + 1, _hop(frame))[:, None] + np.arange(frame)


def _sum_in_pieces(signal: Any, measured: np.ndarray, frame: int, bins: np.ndarray) -> tuple:
    """The sum of the frames' outer products, in double precision; their number; and a status."""
    total, frames = np.zeros((len(bins), len(signal), len(signal)), complex), 0
    signal = signal if isinstance(signal, np.ndarray) else np.asarray(signal)
    stride = _hop(frame) * max(16, _PIECE // len(signal) // _hop(frame))
    for start in range(0, signal.shape[1] - frame + 1, stride):
        piece = signal[:, start : start + stride + frame - _hop(frame)]
        is_masked = np.ma.getmaskarray(piece)[measured].any(axis=0)
        is_whole = ~is_masked[_frame_indices(len(is_masked), frame)].any(axis=1)
        samples = np.asarray(filled(piece), np.promote_types(piece.dtype, float), order="C")
        if not np.isfinite(samples).all():
            raise ValueError("signal must be finite")
        spectra = np.ascontiguousarray(_transform(np, samples, frame, bins)[..., is_whole])
        total += spectra @ spectra.conj().mT
        frames += int(is_whole.sum())
        _release(signal)
    if not frames:
        raise ValueError(f"the signal's mask leaves no run of {frame} samples for a frame")
    return total, frames, np.int32(0)


def _release(signal: Any) -> None:
    """Give back the pages of a mapped file, which would count as the process's own memory."""
    # Those of a copy-on-write map may hold the only copy of the user's changes.
    if isinstance(signal, np.memmap) and signal.mode in ("r", "r+", "w+"):
        while isinstance(signal, np.ndarray):
            signal = signal.base
        if hasattr(mmap, "MADV_DONTNEED"):
            signal.madvise(mmap.MADV_DONTNEED)


def _sum_traced(signal: Any, frame: int, bins: np.ndarray) -> tuple:
    """`_sum_in_pieces`, in the signal's own precision."""
    largest = jnp.abs(signal).max()
    spectra = _transform(jnp, signal / jnp.where(largest > 0, largest, 1), frame, bins)
    # White samples of unit power would put 3 frame / 8 in each bin.
    amplitude = jnp.sqrt(jnp.mean(jnp.abs(spectra) ** 2) / frame)
    is_drowned = (largest > 0) & (amplitude < _CLEAR_OF_ROUNDING * jnp.finfo(spectra.dtype).eps)
    return gram(spectra), spectra.shape[-1], jnp.int32(is_drowned * Status.NEEDS_64_BITS)
