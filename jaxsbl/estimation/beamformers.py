"""Spatial filters, one for each atom: the classical ones, and Wipf and Nagarajan's."""

from dataclasses import dataclass
from functools import partial
from numbers import Integral

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsbl.estimation.filters import Design, measure_filters, unit_gain, wiener
from jaxsbl.estimation.inference import outlier_weights
from jaxsbl.estimation.loading import whiten_loaded
from jaxsbl.estimation.outliers import with_noise
from jaxsbl.estimation.result import Fit, check_fitted
from jaxsbl.estimation.subspace import atom_norms, split_subspaces, tail_noise
from jaxsbl.linalg import abs2, adjoint, entry_point, epsilon, is_concrete, matmul, safe_divide
from jaxsbl.model.arrays import as_array
from jaxsbl.model.factors import differentiable_factor
from jaxsbl.model.inputs import (
    Covariance,
    Data,
    Inputs,
    check_data,
    check_inputs,
    refuse_noise_model,
)
from jaxsbl.model.masks import filled
from jaxsbl.model.padding import padded, trimmed
from jaxsbl.model.precision import keep_double, picks_precision
from jaxsbl.model.priors import Blocks
from jaxsbl.model.rounding import check_range, with_usable_noise
from jaxsbl.model.scaling import Scaled, scale
from jaxsbl.model.status import Status, checked

# An eigenvalue of S keeps about three digits while it is this many times their rounding.
_CLEAR_OF_ROUNDING = 100


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Beamformer:
    """Spatial filters and their output. With bins, each array has a leading bins axis.

    Attributes
    ----------
    weights
        The filters w, of shape (sensors, atoms): x̂ = wᴴ y.
    power
        diag(X̂ X̂ᴴ)/n on the data, summed over the atoms of each block; of shape (blocks,).
    gain
        The paper's gain factor: ν, summed over each block, or γ for `rvm_gamma`.
    normalized
        ``power`` over the power that the filters pass from the noise alone, where it is near 1.
    """

    weights: Array
    power: Array
    gain: Array
    normalized: Array

    @picks_precision
    def apply(self, data: ArrayLike) -> Array:
        """Time courses, (atoms[, snapshots]), from data of shape (sensors[, snapshots]).

        A masked snapshot gives zeros. A sensor may be masked if it was when the filters were made.
        """
        if isinstance(data, Covariance):
            raise ValueError("apply needs snapshots: a Covariance has no time courses")
        keep_double(self.weights)
        samples = check_data(self.weights.shape, data)
        if np.ma.is_masked(samples):
            masked = np.ma.getmaskarray(samples).reshape(*self.weights.shape[:-1], -1)
            unused = ~np.asarray(self.weights).any(axis=-1, keepdims=True)
            if np.any(masked & ~unused & ~masked.all(axis=-2, keepdims=True)):
                raise ValueError(
                    "data has a mask on a sensor that these filters use: make them from data "
                    "with the same sensors masked"
                )
        return _apply(self.weights, as_array("data", filled(samples)))

    def __repr__(self) -> str:
        if not is_concrete(self.power):
            return f"Beamformer(weights={self.weights!r}, ...)"
        *leading, sensors, atoms = self.weights.shape
        filters = f"{atoms} filters on {sensors} sensors"
        if leading:
            return f"Beamformer({filters}, for each of {' x '.join(map(str, leading))})"
        block = np.argmax(self.power)
        return f"Beamformer({filters}, highest power {self.power[block]:.4g} at block {block})"


@picks_precision
def mvab(
    dictionary: ArrayLike,
    data: Data,
    *,
    loading: ArrayLike = 0.0,
    noise: ArrayLike | None = None,
    prior: Blocks | None = None,
) -> Beamformer:
    """The minimum variance adaptive beamformer, w = ν S⁻¹ φ; for blocks, LCMV.

    Parameters
    ----------
    loading
        Added to the diagonal of the whitened S, as a fraction of its mean eigenvalue. If S is
        singular without it, a direct call raises, and a transformed one uses the least that works.
    noise
        Whitens the data and scales ``normalized``. By default it is white, at the mean of the
        eigenvalues of S that are alike. This and the other arguments take the forms of `fit`'s.
    """
    inputs = _check_inputs(dictionary, data, noise, prior)
    fraction = as_array("loading", loading)
    if fraction.shape or jnp.iscomplexobj(fraction):
        raise ValueError(f"loading must be one real number, not of shape {fraction.shape}")
    return _trimmed(_mvab(padded(inputs)[0], fraction.astype(inputs.real_dtype)), inputs)


@picks_precision
def bartlett(
    dictionary: ArrayLike,
    data: Data,
    *,
    noise: ArrayLike | None = None,
    prior: Blocks | None = None,
) -> Beamformer:
    """The conventional beamformer, w = φ/‖φ‖² after whitening. The arguments are `mvab`'s."""
    inputs = _check_inputs(dictionary, data, noise, prior)
    return _trimmed(_bartlett(padded(inputs)[0]), inputs)


@picks_precision
def rvm_nu(dictionary: ArrayLike, data: Data, fit: Fit) -> Beamformer:
    """RVM-ν: `mvab` with the fitted Σ in place of S. Its peaks estimate the sources' powers."""
    return _of_fit(dictionary, data, fit, unit_gain)


@picks_precision
def rvm_gamma(dictionary: ArrayLike, data: Data, fit: Fit) -> Beamformer:
    """RVM-γ: the filters of the posterior mean, w = γ Σ⁻¹ φ. Sharper than `rvm_nu`, and shrunk."""
    return _of_fit(dictionary, data, fit, wiener)


@picks_precision
def music(dictionary: ArrayLike, data: Data, sources: int | None = None) -> Array:
    """The MUSIC pseudospectrum, ‖φ‖² over its squared norm outside the signal subspace.

    Parameters
    ----------
    data
        As for `fit`, with white noise. On `model_covariance` this is RVM-MUSIC, which resolves
        coherent sources.
    sources
        The dimension of the signal subspace. By default the eigenvalues decide (at least 1).

    Returns
    -------
    Array
        Of shape (atoms,), with a leading bins axis if the dictionary has one.
    """
    inputs = check_inputs(dictionary, data, None, None)
    sensors = inputs.measured.sum()
    if sources is not None and not (isinstance(sources, Integral) and 0 < sources < sensors):
        raise ValueError(f"sources must be an integer from 1 to {sensors - 1}, not {sources!r}")
    spectrum = _music(padded(inputs)[0], None if sources is None else np.int32(sources))
    return trimmed(spectrum, (*inputs.bin_shape, inputs.blocks))


def _check_inputs(
    dictionary: ArrayLike, data: Data, noise: ArrayLike | None, prior: Blocks | None
) -> Inputs:
    refuse_noise_model(noise)
    return check_inputs(dictionary, data, noise, prior)


def _of_fit(dictionary: ArrayLike, data: Data, fit: Fit, design: Design) -> Beamformer:
    inputs, gamma = check_fitted(dictionary, data, fit)
    if fit.is_impulsive and not inputs.is_covariance:
        weights, _ = outlier_weights(inputs, gamma)
        inputs = with_noise(inputs, weights, inputs.noise, weighs_data=True)
    return _trimmed(_rvm(*padded(inputs, gamma), design), inputs)


def _trimmed(result: Beamformer, inputs: Inputs) -> Beamformer:
    weights, *per_block = vars(result).values()
    per_block = [trimmed(x, (*inputs.bin_shape, inputs.blocks)) for x in per_block]
    weights = inputs.user_atoms(trimmed(weights, inputs.dictionary.shape), -1)
    return Beamformer(weights, *per_block)


@entry_point
def _apply(weights: Array, samples: Array) -> Array:
    rows = weights.shape[:-1]
    courses = matmul(adjoint(weights), samples.reshape(*rows, -1))
    return courses.reshape(courses.shape[:-1] + samples.shape[len(rows) :])


@checked
def _mvab(inputs: Inputs, loading: Array) -> tuple[Beamformer, Array]:
    valid = jnp.isfinite(loading) & (loading >= 0)
    scaled = _with_noise(inputs).refuse_if(~valid, Status.BAD_LOADING)
    problem = scaled.problem
    load = jnp.where(valid, loading, 1) * safe_divide(problem.power, problem.rank)
    whitener, singular = whiten_loaded(problem, load, inputs.eigenvalue_rounding)
    smallest = 1 / abs2(whitener).sum(axis=-1).max(axis=-1)
    scaled = _check_eigenvalue(inputs, scaled, smallest)
    # With enough snapshots, it may be rounding alone that has made S singular.
    is_in_doubt = inputs.is_rounded & jnp.all(problem.snapshots >= problem.rank)
    fault = jnp.where(is_in_doubt, Status.NEEDS_64_BITS, Status.NEEDS_LOADING)
    return _beamformer(inputs, scaled.refuse_if(singular.any(), fault), whitener, unit_gain)


@checked
def _bartlett(inputs: Inputs) -> tuple[Beamformer, Array]:
    scaled = _with_noise(inputs)
    whitener = scaled.problem.identity / jnp.sqrt(scaled.parameters.noise)[:, None, None]
    return _beamformer(inputs, scaled, whitener, unit_gain)


@partial(checked, static="design")
def _rvm(inputs: Inputs, gamma: Array, design: Design) -> tuple[Beamformer, Array]:
    scaled = with_usable_noise(scale(inputs, gamma))
    whitener = differentiable_factor(scaled.problem, scaled.parameters).matrix
    return _beamformer(inputs, scaled, whitener, design)


@checked
def _music(inputs: Inputs, sources: Array | None) -> tuple[Array, Array]:
    scaled = scale(inputs)
    problem, rounding = scaled.problem, inputs.eigenvalue_rounding
    if sources is None:
        split = split_subspaces(problem, rounding)
        # With no two eigenvalues alike, every one that is not zero is signal.
        distinct = (split.sources == split.rank - 1) | (2 * split.rank <= problem.rank)
        sources = jnp.clip(
            jnp.where(distinct, split.rank, split.sources), 1, inputs.measured.sum() - 1
        )
    split = split_subspaces(problem, rounding, sources)
    norms, outside = atom_norms(problem.dictionary, split.projector)
    distances = jnp.maximum(outside, epsilon(norms) ** 2 * norms)
    status = _check_eigenvalue(inputs, scaled, split.weakest).status
    return inputs.drop_bins(safe_divide(norms, distances)), status


def _with_noise(inputs: Inputs) -> Scaled:
    """Scale a problem whose noise, if not given, is estimated from the eigenvalues."""
    scaled = scale(inputs)
    if inputs.noise is not None:
        return scaled
    problem, parameters = scaled.problem, scaled.parameters
    split = split_subspaces(problem, inputs.eigenvalue_rounding)
    noise = jnp.where(problem.power > 0, tail_noise(problem, split), parameters.noise)
    scaled = _check_eigenvalue(inputs, scaled, split.weakest)
    return scaled._replace(parameters=parameters._replace(noise=noise))


def _check_eigenvalue(inputs: Inputs, scaled: Scaled, smallest: Array) -> Scaled:
    """Ask for the data's other digits if the smallest eigenvalue of S in use is near rounding."""
    rounding = inputs.eigenvalue_rounding * scaled.problem.power
    blurred = inputs.is_rounded & jnp.any(smallest < _CLEAR_OF_ROUNDING * rounding)
    return scaled.refuse_if(blurred, Status.NEEDS_64_BITS)


def _beamformer(
    inputs: Inputs, scaled: Scaled, whitener: Array, design: Design
) -> tuple[Beamformer, Array]:
    """The filters of a design, in the user's units, and the status."""
    problem, parameters, units, _ = scaled
    weights, power, gain, noise_gain = measure_filters(design, problem, parameters, whitener)
    result = Beamformer(
        weights=weights,
        power=units.user_gamma(power),
        gain=units.user_gamma(gain),
        normalized=safe_divide(power, parameters.noise[:, None] * noise_gain),
    )
    status = check_range(check_range(scaled, power), gain).status
    return jax.tree.map(inputs.drop_bins, result), status
