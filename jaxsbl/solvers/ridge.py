"""Newton's method for a support far smaller than the sensors, as in kernel regression.

With the ridge system [Φ √(γ/noise); I] = Q R on the support, a vector is whitened by padding it
with zeros and removing its part along Q. So a step costs support × sensors × atoms, and no matrix
is sensors × sensors. Shapes are static, so each step takes the least of a few sizes that will do.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsbl.linalg import (
    abs2,
    adjoint,
    coordinates,
    diagonal,
    identity_like,
    loop_until_stopped,
    matmul,
    qr,
    safe_divide,
    sequential_on_cpu,
)
from jaxsbl.model.evidence import optimality, whitened_traces
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.solvers.descent import descend
from jaxsbl.solvers.driver import Solution, cancellation, step_unless_done, unsolved
from jaxsbl.solvers.newton import Newton, dense_start, inner_tolerance
from jaxsbl.solvers.selection import choose_neighbours, largest, ridge_sizes, support_capacity

R = TypeVar("R")

# The start samples up to this many atoms, or this share of the sensors if that is more.
_SAMPLE, _SAMPLE_SHARE = 48, 1 / 8


@sequential_on_cpu
def minimize_ridge(solver: Newton, problem: Problem, start: Parameters) -> Solution:
    """Minimise in γ, and in the noise if it is learned. Too large a support leaves it running."""
    sizes = ridge_sizes(problem)
    if problem.whitener.ndim == 3:
        # Applying it in every step would cost sensors² × atoms.
        problem = problem.with_rows(problem.joined())
    steps = [partial(_advance, solver, problem, size) for size in sizes]

    def outgrown(solution: Solution) -> Array:
        return jnp.count_nonzero(solution.parameters.gamma) > _most_support(np.array(sizes))

    start = lax.cond(jnp.any(start.gamma > 0), lambda: start, partial(_start, problem, start))
    return loop_until_stopped(
        problem.stop,
        lambda solution: ~solution.ended & ~outgrown(solution).all(),
        lambda solution: lax.switch(outgrown(solution).sum(), steps, solution),
        unsolved(start),
    )


def if_ridge_holds(
    problem: Problem, gamma: Array, small: Callable[..., R], general: Callable[..., R], *args: Any
) -> R:
    """``small(*args)`` if the largest of `ridge_sizes` holds the support, or else ``general``."""
    # Without checkpoints, a derivative of each branch would store zeros for all the other keeps.
    few = jnp.count_nonzero(gamma) <= ridge_sizes(problem)[-1]
    return lax.cond(few, jax.checkpoint(small), jax.checkpoint(general), *args)


def with_capacity(problem: Problem, gamma: Array, function: Callable[..., R], *args: Any) -> R:
    """``function(capacity, *args)``, for a static number of blocks that suits the support."""
    general = partial(function, support_capacity(problem))
    if not (sizes := ridge_sizes(problem)):
        return general(*args)
    return if_ridge_holds(problem, gamma, partial(function, sizes[-1]), general, *args)


def _most_support(size: np.ndarray) -> np.ndarray:
    return 7 * size // 8


def _start(problem: Problem, start: Parameters) -> Parameters:
    """A dense start over every block, in the span of the data and of an even sample of them."""
    sizes, most = np.array(ridge_sizes(problem)), max(_SAMPLE, _SAMPLE_SHARE * problem.sensors)
    size = sizes[sizes * problem.size <= most].max(initial=sizes[0])
    blocks = jnp.arange(size) * (problem.blocks - 1) // (size - 1)
    if problem.constants is not None:
        # Centring needs the whole of the intercept. Without one, this is the first block again.
        blocks = blocks.at[0].set(problem.constants.argmax() // problem.size)
    basis, factor = qr(problem.take(blocks).joined())
    atoms = size * problem.size
    if problem.learn_noise:
        unexplained = jnp.sum(abs2(factor[:, atoms:, atoms:])) / (problem.rank - atoms)
        start = start._replace(noise=problem.resolved(unexplained, start.noise))
    gamma = dense_start(problem.projected(basis), start, int(_most_support(size)))
    return start._replace(gamma=gamma)


def ridge_system(problem: Problem, parameters: Parameters) -> Array:
    """[Φ √(γ/noise); I], with a root of C folded into Φ."""
    deviations = problem.per_atom(jnp.sqrt(parameters.gamma / parameters.noise))
    weighted = problem.columns(None, parameters.rho) * deviations
    return jnp.concatenate([weighted, identity_like(weighted.mT)], axis=1)


def _advance(solver: Newton, problem: Problem, size: int, solution: Solution) -> Solution:
    """Evaluate every block, and step on a working set of ``size``."""
    (gamma, noise, rho), atoms = solution.parameters, size * problem.size
    support = largest(gamma > 0, size)
    basis, factor = qr(ridge_system(problem.take(support), solution.parameters.take(support)))
    projector = adjoint(basis[:, :-atoms])

    def residual(vectors: Array, inside: Array) -> Array:
        return jnp.pad(vectors, ((0, 0), (0, atoms), (0, 0))) - matmul(basis, inside)

    residuals = residual(problem.columns(None, rho), problem.columns(projector, rho))
    misfit = residual(problem.data, matmul(projector, problem.data))
    if problem.learn_noise:
        # The best common factor on γ and the noise leaves the ridge system as it is. Where γ is
        # then stationary, so is the noise.
        best = problem.resolved(jnp.sum(abs2(misfit)) / problem.rank, noise)
        gamma, noise = gamma * (best / noise), best
    misfit /= jnp.sqrt(noise)
    s, q = (trace / noise for trace in whitened_traces(problem, residuals, misfit))
    log_det = jnp.sum(problem.rank * jnp.log(noise)) + jnp.sum(jnp.log(diagonal(abs2(factor))))
    cost, gap = log_det + jnp.sum(abs2(misfit)), optimality(gamma, s, q)

    def update() -> Parameters:
        # The padding of a residual holds the coefficients of its regression on the support.
        nearest = abs2(residuals[0, -atoms:, :: problem.size]).argmax(axis=0) // problem.size
        blocks = choose_neighbours(size, gamma, safe_divide(q, s), nearest, solution.steps)
        chosen = residuals[..., problem.atoms_of(blocks)] / jnp.sqrt(noise)
        whitened, data = jnp.split(coordinates(jnp.concatenate([chosen, misfit], -1)), [atoms], -1)
        tol = inner_tolerance(solver, gap)
        moved = descend(problem, whitened, data, gamma[blocks], tol, solver.tol)
        return Parameters(gamma.at[blocks].set(moved), noise, rho)

    here = solution.at(Parameters(gamma, noise, rho), cost, gap, s, q)
    excess = safe_divide(jnp.sum(abs2(factor)) * noise, problem.power)
    return step_unless_done(solver, solution, here, cancellation(problem, excess, noise), update)
