"""The classical rules, each of which multiplies γ by a function of s and q."""

from typing import ClassVar

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsbl.linalg import epsilon, safe_divide, safe_sqrt
from jaxsbl.model.evidence import Evidence
from jaxsbl.model.parts import pytree
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.solvers.base import Solver


@pytree
class EM(Solver):
    """Expectation maximisation: (12) and (13) of Wipf and Nagarajan.

    The cost never rises, but γ falls to zero only as 1/steps, hence the looser default ``tol``.
    """

    tol: ArrayLike = 1e-2
    max_steps: ArrayLike = 50_000
    takes_padding: ClassVar[bool] = True

    def update(self, problem: Problem, parameters: Parameters, evidence: Evidence) -> Parameters:
        gamma, amplitudes = parameters.gamma, problem.amplitudes
        # The E-step's moments, as means over the amplitudes of a block.
        mean_square = gamma * (gamma * evidence.q) / amplitudes
        variance = gamma * (1 - gamma * evidence.s / amplitudes)
        return parameters._replace(gamma=mean_square + jnp.maximum(variance, 0))


@pytree
class MacKay(Solver):
    """MacKay's rule, γ ← γ q/s. Much faster than `EM`, with no proof that the cost falls."""

    tol: ArrayLike = 1e-3
    max_steps: ArrayLike = 50_000
    takes_padding: ClassVar[bool] = True

    def update(self, problem: Problem, parameters: Parameters, evidence: Evidence) -> Parameters:
        return _multiply(parameters, evidence.ratio, evidence.s)


@pytree
class Convex(Solver):
    """The convex-bound rule, γ ← γ √(q/s). The cost never rises, at half `MacKay`'s pace."""

    tol: ArrayLike = 1e-3
    max_steps: ArrayLike = 50_000
    takes_padding: ClassVar[bool] = True

    def update(self, problem: Problem, parameters: Parameters, evidence: Evidence) -> Parameters:
        return _multiply(parameters, safe_sqrt(evidence.ratio), evidence.s)


def _multiply(parameters: Parameters, factor: Array, s: Array) -> Parameters:
    """Scale γ, stopping where Σ no longer feels it: after an underflow it could never return."""
    gamma = parameters.gamma
    least = jnp.minimum(gamma, safe_divide(epsilon(gamma), s))
    return parameters._replace(gamma=jnp.maximum(gamma * factor, least))
