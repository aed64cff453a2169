"""Parallel clustered SBL (Prasad, Murthy and Rao)."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxsbl.linalg import adjoint, gram, identity_like, invert_positive, matmul
from jaxsbl.model.evidence import Evidence
from jaxsbl.model.parts import pytree
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.model.scaling import Scaled
from jaxsbl.model.status import Status
from jaxsbl.solvers.splitting import Parts, SplittingSolver, is_given, surplus


@pytree
class PCSBL(SplittingSolver):
    """PC-SBL: EM for uncorrelated blocks of M atoms, as M parallel problems of one atom a block.

    Each step equals one of `EM`, whatever the shares.

    Parameters
    ----------
    shares
        The share β_m of the noise in each sub-problem: M positive numbers that sum to 1. By default
        they are equal.
    """

    def admit(self, scaled: Scaled) -> Scaled:
        scaled = super().admit(scaled)
        problem, unknowns = scaled.problem, scaled.parameters.prior
        if unknowns is not None:
            raise ValueError("PCSBL needs rho=0, not None: KCSBL and Newton learn it")
        matrix = problem.prior.correlation(unknowns)
        is_correlated = matrix is not None and jnp.any(matrix != identity_like(matrix))
        return scaled.refuse_if(is_correlated, Status.BAD_RHO)

    def update(self, problem: Problem, parameters: Parameters, evidence: Evidence) -> Parameters:
        parts = self.split(problem, parameters, evidence)
        means = jax.vmap(_posterior_mean, in_axes=1, out_axes=1)(parts)
        # Over the prior of t_m, the variance of x_m and the square of its mean add up to 1.
        added = surplus(means, means, evidence.whitened.data) / len(means)
        growth = 1 + added.mean(axis=0, where=is_given(problem))
        return parameters._replace(gamma=parameters.gamma * jnp.maximum(growth, 0))


def _posterior_mean(part: Parts) -> Array:
    """E[x_m | t_m] for each column of t_m, by inverting the smaller of two matrices."""
    rows, hidden, information, observed = part

    def invert(overlap: Array) -> Array:
        return invert_positive(identity_like(overlap) + overlap)

    if rows.shape[-2] <= rows.shape[-1]:
        return matmul(invert(information), observed)
    return matmul(rows, matmul(invert(gram(adjoint(rows))), hidden))
