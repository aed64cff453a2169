"""The posterior at given parameters, as a ridge regression that conjugate gradients solve.

The amplitudes of a block are x = L w, where L Lᴴ = C, so that the *weights* w are uncorrelated.
Data and weights are in units of the noise's deviation, and vectors are rows.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.sparse.linalg import cg
from jax.typing import ArrayLike

from jaxsbl.linalg import abs2, eigh, inner, safe_divide, safe_sqrt
from jaxsbl.model.priors import Prior, mix_blocks
from jaxsbl.model.problem import Parameters, Problem

_LANCZOS_STEPS = 32


class Accuracy(NamedTuple):
    """When conjugate gradients stop."""

    absolute: ArrayLike = 0.0
    """The root mean square residual over the support, in posterior deviations of lone atoms."""
    relative: ArrayLike = 0.0
    steps: int = 1000


class Solved(NamedTuple):
    """A solution for each row of the data."""

    shrunk: Array
    """The weights over their prior deviations."""
    scores: Array
    """Φᴴ times the residual, which for the posterior mean is Φᴴ Σ⁻¹ y."""
    residual: Array
    error: Array
    """What `Accuracy.absolute` bounds."""

    @property
    def quadratic(self) -> Array:
        """Summed over the rows. For the posterior mean it is yᴴ Σ⁻¹ y."""
        return abs2(self.residual).sum() + abs2(self.shrunk).sum()


class Ridge(NamedTuple):
    """The system (I + D Φᴴ Φ D) z = D Φᴴ y + ξ, whose weights are D z."""

    dictionary: Any
    root: Array | None
    """L."""
    deviations: Array
    """D, the root of γ over the noise for each atom."""
    norms: Array
    """About the diagonal of Φᴴ Φ."""
    is_used: Array | None = None
    """Which sensors are not held out, if any are."""

    def per_block(self, values: Array) -> Array:
        return values.reshape(-1, self.dictionary.size).sum(axis=1)

    def share_left(self, precisions: Array) -> Array:
        """Each weight's posterior variance over its prior variance."""
        return 1 / (1 + self.deviations**2 * precisions)

    def amplitudes(self, weights: Array) -> Array:
        return weights if self.root is None else mix_blocks(weights, self.root.T)

    def variances(self, of_weights: Array) -> Array:
        """Those of the amplitudes, if the weights are uncorrelated."""
        return of_weights if self.root is None else mix_blocks(of_weights, abs2(self.root).T)

    def apply(self, weights: Array) -> Array:
        return self.dictionary.apply(self.amplitudes(weights))

    def adjoint(self, data: Array) -> Array:
        data = data if self.is_used is None else data * self.is_used
        return self.scores_of_weights(self.dictionary.adjoint(data))

    def scores_of_weights(self, scores: Array) -> Array:
        """The adjoint of `amplitudes`."""
        return scores if self.root is None else mix_blocks(scores, self.root.conj())

    @property
    def balance(self) -> Array:
        """The factor on each unknown that gives the system a diagonal of about 1."""
        return lax.stop_gradient(lax.rsqrt(1 + self.deviations**2 * self.norms))

    def balanced(self, vectors: Array) -> Array:
        """The product with the system, once that is balanced."""
        outer = self.deviations * self.balance
        return self.balance**2 * vectors + outer * self.adjoint(self.apply(outer * vectors))

    def solve(
        self, data: Array, accuracy: Accuracy, prior: ArrayLike = 0.0, start: Array | None = None
    ) -> Solved:
        """Minimise |data − Φ D z|² + |z − prior|². It has a derivative unless given a start."""
        deviations, balance, is_free = self.deviations, self.balance, self.deviations > 0
        count = jnp.sqrt(jnp.maximum(is_free.sum(), 1).astype(deviations.dtype))
        right = balance * (deviations * self.adjoint(data) + is_free * prior)
        first = None if start is None else safe_divide(start, deviations * balance)
        limits: Any = {"tol": accuracy.relative, "atol": accuracy.absolute * count}
        found = cg(self.balanced, right, first, maxiter=accuracy.steps, **limits)[0]
        shrunk = jnp.where(is_free, balance * found, prior)
        residual = data - self.apply(deviations * shrunk)
        scores = self.adjoint(residual)
        # One step of Jacobi's method costs nothing, and spares the scores of strong atoms from
        # magnifying what is left of the error.
        left = balance * (deviations * scores + prior - shrunk)
        shrunk, scores = shrunk + balance * left, scores - self.norms * deviations * balance * left
        return Solved(
            shrunk, scores, residual, jnp.sqrt(abs2(lax.stop_gradient(left)).sum()) / count
        )

    def log_det(self, probes: Array) -> Array:
        """An estimate of log|I + D Φᴴ Φ D| by Lanczos quadrature, from rows of modulus 1."""
        probes = probes * (self.deviations > 0)
        squares = abs2(probes).sum(axis=1)

        def step(state: tuple, _: None) -> tuple[tuple, tuple]:
            previous, current, length = state
            following = self.balanced(current) - length[:, None] * previous
            along = inner(following, current).sum(axis=1)
            following -= along[:, None] * current
            length = jnp.sqrt(abs2(following).sum(axis=1))
            return (current, safe_divide(following, length[:, None]), length), (along, length)

        first = safe_divide(probes, jnp.sqrt(squares)[:, None])
        start = jnp.zeros_like(first), first, jnp.zeros_like(squares)
        along, lengths = lax.scan(step, start, length=_LANCZOS_STEPS)[1]
        beside = lengths.T[:, None] * jnp.eye(_LANCZOS_STEPS, k=-1, dtype=along.dtype)
        matrix = along.T[:, None] * jnp.eye(_LANCZOS_STEPS, dtype=along.dtype) + beside + beside.mT
        values, vectors = eigh(matrix)
        logs = jnp.log(jnp.maximum(values, self.balance.min() ** 2))
        rest = jnp.mean(squares * jnp.sum(vectors[:, 0] ** 2 * logs, axis=1))
        return rest - 2 * jnp.log(self.balance).sum()


def ridge_of(problem: Problem, parameters: Parameters) -> Ridge:
    """The system of a problem from `set_up`."""
    dictionary: Any = problem.dictionary
    # Along the eigenvectors of C, the weights of an incoherent block stay uncorrelated given the
    # data too. The base class's root has those for columns, whatever root a prior prefers.
    root, norms = Prior.root(problem.prior, parameters.prior), dictionary.norms
    if root is not None:
        # Their signs are arbitrary, and must not change between steps that share their weights.
        root *= lax.stop_gradient(jnp.where(root[0] == 0, 1, jnp.sign(root[0]).conj()))
        norms = mix_blocks(norms, lax.stop_gradient(abs2(root)))
        root = root.astype(problem.data.dtype)
    deviations = problem.per_atom(safe_sqrt(parameters.gamma / level_of(parameters)))
    return Ridge(dictionary, root, deviations, norms)


def level_of(parameters: Parameters) -> Array:
    """The variance of the whitened noise."""
    return parameters.noise.reshape(())


def data_of(problem: Problem, parameters: Parameters) -> Array:
    """The root of S, as rows in the units of `Ridge`."""
    return problem.data[0].T * lax.rsqrt(level_of(parameters))
