"""`posterior`, for a `Transform`. The mean, predictions and draws are exact, and the variance is
estimated from probes.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsbl.estimation.prediction import Posterior
from jaxsbl.linalg import entry_point, matmul, safe_divide, sequential_on_cpu
from jaxsbl.model.arrays import is_complex
from jaxsbl.model.inputs import Inputs
from jaxsbl.model.parts import pytree
from jaxsbl.model.status import Status, blank_if, checked, first_fault, is_invalid, report_if_direct
from jaxsbl.model.whitening import whiten
from jaxsbl.operators.probes import MOST_SPREAD, Probed, probes_as_needed, smooth_probes
from jaxsbl.operators.ridge import Accuracy, Ridge, Solved, level_of, ridge_of
from jaxsbl.operators.setting import Setting, set_up

# The real probes that test the shortcut, and that estimate each variance if it fails.
_FEW_PROBES, _MANY_PROBES = 4, 64
_PROBE, _DRAW = Accuracy(0.01, steps=300), Accuracy(relative=1e-4)
# A mean is short of convergence if more than this is left, in the units of `Accuracy.absolute`.
_UNSOLVED = 0.05


def _exact(ridge: Ridge) -> Accuracy:
    return Accuracy(relative=float(jnp.finfo(ridge.norms.dtype).eps) ** 0.9, steps=2000)


@pytree
class OperatorConditions:
    """`Conditions`, for a `Transform`."""

    inputs: Inputs
    gamma: Array

    bins = ()

    def __reduce__(self) -> tuple:
        # A traced function cannot be pickled, so a stored posterior has only its mean and variance.
        return type(None), ()

    def __deepcopy__(self, _memo: dict) -> "OperatorConditions":
        return self

    def predict(self, mean: Array | None, rows: Array) -> tuple[Array | None, Array]:
        """Each of shape (rows, snapshots or 1)."""
        return _predict(self.inputs, self.gamma, mean, rows)

    def sample(self, mean: Array, key: Array, count: int) -> Array:
        return _sample(self.inputs, self.gamma, mean, key, count)


def operator_posterior(inputs: Inputs, gamma: Array) -> Posterior:
    """`posterior`, on arguments that have been checked."""
    mean, variance, status = _posterior(inputs, gamma)
    report_if_direct(variance, status, "posterior", stacklevel=5)
    silence: Any = np.zeros(inputs.dictionary.shape[0], inputs.data.dtype)
    given = replace(inputs, data=silence, is_covariance=False, is_square=False)
    # The user may go on to change a NumPy array of their own, whose memory JAX would share.
    held = jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, (given, gamma))
    return Posterior(mean, variance, OperatorConditions(*held))


def _prepared(inputs: Inputs, gamma: Array) -> tuple[Setting, Ridge, Array]:
    """The setting, its system, and the unit of each of that system's amplitudes."""
    setting = set_up(inputs, gamma)
    problem, parameters, units = setting[:3]
    unit = problem.per_atom(units.source) * jnp.sqrt(level_of(parameters))
    return setting, ridge_of(problem, parameters), unit


def _amplitudes(ridge: Ridge, unit: Array, solved: Solved) -> Array:
    return _user_atoms(ridge, unit * ridge.amplitudes(ridge.deviations * solved.shrunk))


def _user_atoms(ridge: Ridge, rows: Array) -> Array:
    places = ridge.dictionary.matrix.places
    return rows if places is None else rows[..., places]


@entry_point
def _posterior(inputs: Inputs, gamma: Array) -> tuple[Array | None, Array, Array]:
    setting, ridge, unit = _prepared(inputs, gamma)
    problem, mean, error = setting.problem, None, jnp.zeros(())
    if not inputs.is_covariance:
        samples = jnp.where(is_invalid(setting.status), 0, inputs.data)
        # The dictionary's whitener also divides by the size of its entries.
        whitener = jnp.asarray(problem.dictionary.whitener) * setting.size
        samples = whiten(whitener, samples.reshape(1, problem.sensors, -1) / setting.units.data)[
            0
        ].T
        solved = ridge.solve(samples * lax.rsqrt(level_of(setting.parameters)), _exact(ridge))
        mean = _amplitudes(ridge, unit, solved).T
        mean, error = mean.reshape(-1, *inputs.data.shape[1:]), solved.error / len(samples) ** 0.5
    variance = _user_atoms(ridge, _following(ridge, *_estimate_variance(ridge)) * unit * unit)
    status = first_fault(
        (setting.status != 0, setting.status),
        (setting.is_raised, Status.NEEDS_64_BITS),
        (~jnp.isfinite(variance).all(), Status.OUT_OF_RANGE),
        (error > _UNSOLVED, Status.STALLED),
    )
    mean, variance = blank_if(is_invalid(status), (mean, variance))
    return mean, variance, status


def _variance_from(ridge: Ridge, probed: Probed, is_pooled: Array) -> Array:
    prior = ridge.deviations**2
    variance = ridge.variances(prior * ridge.share_left(probed.precisions(ridge, is_pooled)))
    if probed.errors is None:
        return variance
    # Coherent weights are correlated given the data, which only the draws themselves show.
    share = safe_divide(probed.errors, ridge.variances(prior * probed.misses))
    return jnp.where(is_pooled, variance, variance * share)


@sequential_on_cpu
def _estimate_variance(ridge: Ridge) -> tuple[Array, Array]:
    """Of each amplitude, in the units of the system, and whether the shortcut held."""
    many = _MANY_PROBES // (2 if ridge.dictionary.dtype.kind == "c" else 1)

    def holds(probed: Probed) -> Array:
        return (probed.outliers == 0) & (probed.spread < probed.probes * MOST_SPREAD / 2)

    probed, is_pooled = probes_as_needed(ridge, 0, _PROBE, _FEW_PROBES, holds, many)
    return _variance_from(ridge, probed, is_pooled), is_pooled


@jax.custom_jvp
def _following(ridge: Ridge, variance: Array, is_pooled: Array) -> Array:
    """``variance``, with the relative derivative of an estimate from a few probes."""
    return variance


@_following.defjvp
def _following_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    variance, is_pooled = _following(*primals), primals[2]
    rough, change = jax.jvp(
        lambda ridge: _variance_from(ridge, smooth_probes(ridge), is_pooled),
        primals[:1],
        tangents[:1],
    )
    return variance, change * safe_divide(variance, rough)


@checked
def _predict(
    inputs: Inputs, gamma: Array, mean: Array | None, rows: Array
) -> tuple[tuple[Array | None, Array], Array]:
    setting, ridge, unit = _prepared(inputs, gamma)
    places, dtype = ridge.dictionary.matrix.places, ridge.dictionary.dtype
    if mean is not None:
        common = jnp.result_type(rows, mean)
        mean = matmul(rows.astype(common), mean.reshape(len(mean), -1).astype(common))

    def variance_of(row: Array) -> Array:
        if places is not None:
            row = jnp.zeros(len(unit), row.dtype).at[places].set(row)
        # Under a real posterior, the two parts of a complex row have variances that add.
        is_split = is_complex(row) and dtype.kind != "c"
        parts = jnp.stack([row.real, row.imag]) if is_split else row[None].conj()
        wanted = ridge.deviations * ridge.scores_of_weights((parts * unit).astype(dtype))
        size = lax.stop_gradient(jnp.abs(wanted).max())
        silence = jnp.zeros((len(parts), setting.problem.sensors), dtype)
        solved = ridge.solve(silence, _exact(ridge), prior=safe_divide(wanted, size))
        # With A the system and b its right side, this is bᴴ A⁻¹ b as a sum of squares.
        return solved.quadratic * size * size

    status = first_fault(
        (setting.status != 0, setting.status), (~jnp.isfinite(rows.sum()), Status.BAD_ROWS)
    )
    return (mean, lax.map(variance_of, rows)[:, None]), status


@partial(checked, static="count")
def _sample(
    inputs: Inputs, gamma: Array, mean: Array, key: Array, count: int
) -> tuple[Array, Array]:
    setting, ridge, unit = _prepared(inputs, gamma)

    def error(key: Array) -> Array:
        sensors, dtype = setting.problem.sensors, ridge.dictionary.dtype
        numbers = jax.random.normal(key, (1, sensors + len(unit)), dtype)
        noise, prior = jnp.split(numbers, [sensors], axis=1)
        return _amplitudes(ridge, unit, ridge.solve(noise, _DRAW, prior))[0]

    snapshots = mean.size // len(mean)
    errors = lax.map(error, jax.random.split(key, count * snapshots))
    errors = errors.reshape(count, snapshots, len(mean)).mT
    return mean + errors.reshape(count, *mean.shape), setting.status
