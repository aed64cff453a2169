"""Estimating white noise.

Maximising the evidence in γ and the noise together works only while the support stays small: many
dictionaries can build the identity, so that atoms stand in for noise. When most of the data's
eigenvalues are equal, they are the noise. Otherwise it is what the significant blocks leave.
"""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsbl.estimation.elimination import significant_model
from jaxsbl.estimation.implicit import differentiable
from jaxsbl.estimation.pruning import leading_blocks
from jaxsbl.estimation.subspace import eigenvalue_rounding, split_subspaces, tail_noise
from jaxsbl.linalg import abs2, select
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.solvers.driver import Solution

# Eigenvalues are trusted when at least this many, and more than half of them, are alike.
_LEAST_WHITE = 5
# With fewer snapshots than this and than half the sensors, many sources can look like noise.
_ENOUGH_SNAPSHOTS = 32


def estimate_noise(
    problem: Problem,
    parameters: Parameters,
    is_covariance: bool,
    tol: ArrayLike,
    joint: Solution | None,
) -> Array:
    """The noise of each bin. In ``parameters`` it is the data's mean power.

    ``joint`` is an attempt to maximise the evidence in γ and the noise on a small support.
    """
    noise, trusted = jnp.zeros_like(parameters.noise), jnp.zeros(len(problem.data), bool)
    reach = min(problem.sensors, problem.snapshots)
    if reach >= max(_LEAST_WHITE, min(problem.sensors / 2, _ENOUGH_SNAPSHOTS)):
        split = split_subspaces(problem, eigenvalue_rounding(problem.data, is_covariance))
        white = split.rank - split.sources
        noise, trusted = tail_noise(problem, split), (white >= _LEAST_WHITE) & (2 * white > reach)

    known = trusted.all() if joint is None else joint.ended
    blocks, solution = significant_model(problem, parameters, tol, known)
    if joint is not None:
        leaders = leading_blocks(joint, len(blocks))
        blocks, solution = select(known, (leaders, joint.take(leaders)), (blocks, solution))
    modelled = joint_noise(problem.take(blocks), parameters.take(blocks), solution)
    return problem.resolved(jnp.where(trusted, noise, modelled), parameters.noise)


def joint_noise(problem: Problem, parameters: Parameters, joint: Solution) -> Array:
    """The noise at a maximum of the evidence in γ and the noise, with its derivative."""
    problem = replace(problem, learn_noise=True, learn_rho=False)
    return problem.resolved(differentiable(problem, parameters, joint)[0].noise, parameters.noise)


def least_squares_noise(problem: Problem, otherwise: Array) -> Array:
    """What no atom explains. The problem is shortened, so that is the data below their rows."""
    atoms = problem.blocks * problem.size
    unexplained = jnp.sum(abs2(problem.data[:, atoms:]), axis=(1, 2))
    return problem.resolved(unexplained / (problem.rank - atoms), otherwise)
