"""The Kalman filter and Rauch-Tung-Striebel smoother of a vector AR(1) process.

The measurements enter in information form, as J = Φᴴ Φ / noise and u = Φᴴ t / noise, so that no
step depends on the number of sensors. Covariances do not depend on u and have a pass of their own.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsbl.linalg import abs2, invert_positive, matmul, times_adjoint


class Forward(NamedTuple):
    """The filter's matrices, of shape (steps, states, states)."""

    predicted_inverse: Array
    filtered: Array


class Covariances(NamedTuple):
    """Those of `Forward`, and the smoother's, of which ``lag_one`` has one step less."""

    predicted_inverse: Array
    filtered: Array
    smoothed: Array
    lag_one: Array


def predicted_covariance(filtered: Array, gamma: Array, rho: Array) -> Array:
    """The covariance of the next state."""
    driving = 1 - jnp.minimum(abs2(rho), 1) if jnp.iscomplexobj(rho) else (1 - rho) * (1 + rho)
    return abs2(rho) * filtered + driving * jnp.diag(gamma)


def filter_covariances(
    information: Array, gamma: Array, rho: Array, first: Array | None = None
) -> Forward:
    """From J_m and a positive γ. The first state has the covariance ``first``, or else diag γ."""

    def forward(predicted: Array, information: Array) -> tuple[Array, Forward]:
        inverse = invert_positive(predicted)
        filtered = invert_positive(inverse + information)
        return predicted_covariance(filtered, gamma, rho), Forward(inverse, filtered)

    first = jnp.diag(gamma) if first is None else first
    return lax.scan(forward, first.astype(information.dtype), information)[1]


def filter_means(
    matrices: Forward | Covariances, observed: Array, rho: Array, first: Array | None = None
) -> tuple[Array, Array]:
    """From columns u_m, the filtered and the predicted means. The first of those may be given."""

    def forward(predicted: Array, step: tuple) -> tuple[Array, tuple]:
        inverse, filtered, observed = step
        mean = matmul(filtered, matmul(inverse, predicted) + observed)
        return rho * mean, (mean, predicted)

    first = jnp.zeros_like(observed[0]) if first is None else first
    return lax.scan(forward, first, (*matrices[:2], observed))[1]


def smooth_covariances(information: Array, gamma: Array, rho: Array) -> Covariances:
    """From J_m and a positive γ."""

    def backward(later: Array, step: tuple) -> tuple[Array, tuple]:
        filtered, next_inverse = step
        gain = rho.conj() * matmul(filtered, next_inverse)
        lag_one = times_adjoint(later, gain)
        smoothed = filtered + matmul(gain, lag_one - rho * filtered)
        return smoothed, (smoothed, lag_one)

    inverse, filtered = filter_covariances(information, gamma, rho)
    steps = filtered[:-1], inverse[1:]
    _, (smoothed, lag_one) = lax.scan(backward, filtered[-1], steps, reverse=True)
    return Covariances(inverse, filtered, jnp.concatenate([smoothed, filtered[-1:]]), lag_one)


def smooth_means(covariances: Covariances, observed: Array, rho: Array) -> tuple[Array, Array]:
    """From columns u_m, the means of x_m, and of its innovation over the innovation's variance."""

    def backward(later: Array, step: tuple) -> tuple[Array, tuple]:
        inverse, filtered, mean, predicted = step
        smoothed = mean + rho.conj() * matmul(filtered, later)
        score = matmul(inverse, smoothed - predicted)
        return score, (smoothed, score)

    steps = *covariances[:2], *filter_means(covariances, observed, rho)
    return lax.scan(backward, jnp.zeros_like(observed[0]), steps, reverse=True)[1]
