"""Spatial filters, one for each atom: the classical ones, and Wipf and Nagarajan's."""

from dataclasses import dataclass
from numbers import Integral

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsbl.estimation.filters import Design, measure_filters, unit_gain, wiener
from jaxsbl.estimation.loading import whiten_loaded
from jaxsbl.estimation.result import Fit, check_fitted
from jaxsbl.estimation.subspace import atom_norms, eigenvalue_rounding, split_subspaces, tail_noise
from jaxsbl.linalg import adjoint, entry_point, epsilon, matmul, safe_divide
from jaxsbl.model.frames import whiten_model
from jaxsbl.model.inputs import Covariance, Data, Inputs, as_array, check_data, check_inputs
from jaxsbl.model.priors import Blocks
from jaxsbl.model.scaling import Scaled, scale
from jaxsbl.model.status import Status, checked, first_fault


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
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

    def apply(self, data: ArrayLike) -> Array:
        """Time courses, (atoms[, snapshots]), from data of shape (sensors[, snapshots])."""
        if isinstance(data, Covariance):
            raise ValueError("apply needs snapshots: a Covariance has no time courses")
        return _apply(self.weights, check_data(self.weights.shape, data)[0])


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
    inputs = check_inputs(dictionary, data, noise, prior)
    fraction = as_array("loading", loading)
    if fraction.shape or jnp.iscomplexobj(fraction):
        raise ValueError(f"loading must be one real number, not of shape {fraction.shape}")
    return _mvab(inputs, fraction.astype(inputs.real_dtype))


def bartlett(
    dictionary: ArrayLike,
    data: Data,
    *,
    noise: ArrayLike | None = None,
    prior: Blocks | None = None,
) -> Beamformer:
    """The conventional beamformer, w = φ/‖φ‖² after whitening. The arguments are `mvab`'s."""
    return _bartlett(check_inputs(dictionary, data, noise, prior))


def rvm_nu(dictionary: ArrayLike, data: Data, fit: Fit) -> Beamformer:
    """RVM-ν: `mvab` with the fitted Σ in place of S. Its peaks estimate the sources' powers."""
    return _rvm_nu(*check_fitted(dictionary, data, fit))


def rvm_gamma(dictionary: ArrayLike, data: Data, fit: Fit) -> Beamformer:
    """RVM-γ: the filters of the posterior mean, w = γ Σ⁻¹ φ. Sharper than `rvm_nu`, and shrunk."""
    return _rvm_gamma(*check_fitted(dictionary, data, fit))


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
    sensors = inputs.dictionary.shape[-2]
    if sources is not None and not (isinstance(sources, Integral) and 0 < sources < sensors):
        raise ValueError(f"sources must be an integer from 1 to {sensors - 1}, not {sources!r}")
    return _music(inputs, None if sources is None else np.int32(sources))


@entry_point
def _apply(weights: Array, samples: Array) -> Array:
    rows = weights.shape[:-1]
    courses = matmul(adjoint(weights), samples.reshape(*rows, -1))
    return courses.reshape(courses.shape[:-1] + samples.shape[len(rows) :])


@checked
def _mvab(inputs: Inputs, loading: Array) -> tuple[Beamformer, Array]:
    scaled = _with_noise(inputs)
    problem = scaled.problem
    valid = jnp.isfinite(loading) & (loading >= 0)
    load = jnp.where(valid, loading, 1) * safe_divide(problem.power, problem.rank)
    rounding = eigenvalue_rounding(problem.data, inputs.is_covariance)
    frame, singular = whiten_loaded(problem, load, rounding)
    status = first_fault(
        (scaled.status != 0, scaled.status),
        (~valid, Status.BAD_LOADING),
        (singular.any(), Status.NEEDS_LOADING),
    )
    return _beamformer(inputs, scaled, frame, unit_gain), status


@checked
def _bartlett(inputs: Inputs) -> tuple[Beamformer, Array]:
    scaled = _with_noise(inputs)
    frame = scaled.problem.identity / jnp.sqrt(scaled.parameters.noise)[:, None, None]
    return _beamformer(inputs, scaled, frame, unit_gain), scaled.status


@checked
def _rvm_nu(inputs: Inputs, gamma: Array) -> tuple[Beamformer, Array]:
    scaled = scale(inputs, gamma)
    frame = whiten_model(scaled.problem, scaled.parameters).matrix
    return _beamformer(inputs, scaled, frame, unit_gain), scaled.status


@checked
def _rvm_gamma(inputs: Inputs, gamma: Array) -> tuple[Beamformer, Array]:
    scaled = scale(inputs, gamma)
    frame = whiten_model(scaled.problem, scaled.parameters).matrix
    return _beamformer(inputs, scaled, frame, wiener), scaled.status


@checked
def _music(inputs: Inputs, sources: Array | None) -> tuple[Array, Array]:
    problem, _, _, status = scale(inputs)
    rounding = eigenvalue_rounding(problem.data, inputs.is_covariance)
    if sources is None:
        split = split_subspaces(problem, rounding)
        # With no two eigenvalues alike, every one that is not zero is signal.
        distinct = (split.sources == split.rank - 1) | (2 * split.rank <= problem.sensors)
        sources = jnp.clip(jnp.where(distinct, split.rank, split.sources), 1, problem.sensors - 1)
    norms, outside = atom_norms(problem, split_subspaces(problem, rounding, sources))
    distances = jnp.maximum(outside, epsilon(norms) ** 2 * norms)
    return inputs.drop_bins(safe_divide(norms, distances)), status


def _with_noise(inputs: Inputs) -> Scaled:
    """Scale a problem whose noise, if not given, is estimated from the eigenvalues."""
    scaled = scale(inputs)
    if inputs.noise is not None:
        return scaled
    problem, parameters = scaled.problem, scaled.parameters
    split = split_subspaces(problem, eigenvalue_rounding(problem.data, inputs.is_covariance))
    noise = jnp.where(problem.power > 0, tail_noise(problem, split), parameters.noise)
    return scaled._replace(parameters=parameters._replace(noise=noise))


def _beamformer(inputs: Inputs, scaled: Scaled, frame: Array, design: Design) -> Beamformer:
    """The filters of a design, in the user's units."""
    problem, parameters, units, _ = scaled
    weights, power, gain, noise_gain = measure_filters(design, problem, parameters, frame)
    result = Beamformer(
        weights=weights,
        power=units.user_gamma(power),
        gain=units.user_gamma(gain),
        normalized=safe_divide(power, parameters.noise[:, None] * noise_gain),
    )
    return jax.tree.map(inputs.drop_bins, result)
