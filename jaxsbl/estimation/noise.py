"""Estimating white noise.

Maximising the evidence in γ and the noise together works only while the support stays small: many
dictionaries can build the identity, so that atoms stand in for noise. When most of the data's
eigenvalues are equal, they are the noise. Otherwise it is what the significant blocks leave, or
what all of them leave if they are few.
"""

from dataclasses import replace
from functools import partial

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsbl.estimation.elimination import significant_model
from jaxsbl.estimation.implicit import differentiable
from jaxsbl.estimation.pruning import leading_blocks
from jaxsbl.estimation.subspace import split_subspaces, tail_noise
from jaxsbl.linalg import (
    abs2,
    adjoint,
    column_sums,
    epsilon,
    gram,
    matmul,
    safe_divide,
    safe_sqrt,
    select,
)
from jaxsbl.model.frames import whiten_model
from jaxsbl.model.inputs import Inputs
from jaxsbl.model.intercept import centred
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.solvers.driver import Solution

# Eigenvalues are trusted when at least this many, and more than half of them, are alike.
_LEAST_WHITE = 5
# With fewer snapshots than this and than half the sensors, many sources can look like noise.
_ENOUGH_SNAPSHOTS = 32
# A residual in fewer directions than this varies too much for pruning to trust it.
_ENOUGH_FREEDOM = 64


def estimate_noise(
    problem: Problem,
    parameters: Parameters,
    rounding: float,
    tol: ArrayLike,
    joint: Solution | None,
) -> Array:
    """The noise of each bin. In ``parameters`` it is the data's mean power.

    ``joint`` is an attempt to maximise the evidence in γ and the noise on a small support.
    Eigenvalues below ``rounding`` times the largest count as zero.
    """
    noise, trusted = jnp.zeros_like(parameters.noise), jnp.zeros(len(problem.data), bool)
    reach = min(problem.sensors, problem.snapshots)
    if reach >= max(_LEAST_WHITE, min(problem.sensors / 2, _ENOUGH_SNAPSHOTS)):
        split = split_subspaces(problem, rounding)
        white = split.rank - split.sources
        noise, trusted = tail_noise(problem, split), (white >= _LEAST_WHITE) & (2 * white > reach)

    known = trusted.all() if joint is None else joint.ended
    blocks, solution = significant_model(problem, parameters, tol, known)
    if joint is not None:
        leaders = leading_blocks(joint, len(blocks))
        blocks, solution = select(known, (leaders, joint.take(leaders)), (blocks, solution))
    learning = replace(problem.take(blocks), learn_noise=True, learn_rho=False)
    modelled = differentiable(learning, parameters.take(blocks), solution)[0].noise
    return problem.resolved(jnp.where(trusted, noise, modelled), parameters.noise)


def suits_least_squares(inputs: Inputs) -> bool:
    """Whether the atoms leave many directions to the noise, and the eigenvalues say little."""
    sensors, atoms = inputs.dictionary.shape[-2:]
    return sensors - atoms >= max(atoms, _ENOUGH_FREEDOM) and inputs.snapshots < _ENOUGH_SNAPSHOTS


def least_squares_noise(problem: Problem, otherwise: Array) -> Array:
    """What no atom explains, over its degrees of freedom: unbiased, however many atoms are in use.

    A ridge at the precision keeps dependent atoms from being counted twice.
    """
    columns = problem.columns(None, None)
    if problem.constants is not None:
        # Centring keeps the span, and sets a feature with a large mean apart from the intercept.
        columns = jnp.where(problem.constants, columns, centred(problem, columns))
    units = safe_divide(columns, safe_sqrt(column_sums(abs2(columns)))[:, None])
    ones = partial(jnp.ones, dtype=otherwise.dtype)
    plain = replace(problem, dictionary=units, whitener=ones(units.shape[:2]), size=1)
    broad = Parameters(ones(plain.blocks) / epsilon(units), ones(len(units)), None)
    # Under so broad a prior, Σ⁻¹ projects on the directions that the atoms leave.
    frame = whiten_model(plain, broad).matrix
    residual = abs2(matmul(adjoint(frame), matmul(frame, problem.data))).sum(axis=(1, 2))
    freedom = abs2(gram(frame)).sum(axis=(1, 2)) + problem.unlisted
    return problem.resolved(residual / freedom, otherwise)
