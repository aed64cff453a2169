"""The derivative of a solution, by the implicit function theorem, whichever solver found it.

On its support a solution makes the gradient g of the cost vanish, so it moves by −H⁻¹ dg. Off the
support it stays at zero.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from jaxsbl.linalg import (
    adjoint,
    diagonal,
    equilibrated,
    in_any_member,
    largest,
    matmul,
    matvec,
    safe_divide,
    sequential_on_cpu,
    solve_general,
)
from jaxsbl.model.curvature import curvature
from jaxsbl.model.evidence import cost_of, in_support
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.model.status import is_invalid
from jaxsbl.model.temporal import moving_factor
from jaxsbl.solvers.driver import Solution
from jaxsbl.solvers.selection import derivative_size, working_size
from jaxsbl.solvers.shared import is_free


@partial(jax.custom_jvp, nondiff_argnums=(3, 4))
def differentiable(
    problem: Problem,
    given: Parameters,
    solution: Solution,
    spaces: tuple[int | None, ...],
    learns_noise: bool,
) -> tuple[Parameters, Array]:
    """The solution's parameters and cost, as functions of the problem and of a given noise.

    ``spaces`` are the values of `Problem.capacity` that were tried.
    """
    return solution.parameters, solution.cost


@differentiable.defjvp
def _solution_jvp(
    spaces: tuple, learns_noise: bool, primals: tuple, tangents: tuple
) -> tuple[tuple, tuple]:
    problem, given, solution = primals
    parameters, cost = differentiable(problem, given, solution, spaces, learns_noise)

    def change(count: int, moving: Problem, moving_noise: Array) -> tuple[Parameters, Array]:
        here = solution._replace(parameters=parameters)
        return _change(count, learns_noise, problem, here, moving, moving_noise)

    general, moving = partial(change, derivative_size(problem)), (tangents[0], tangents[1].noise)
    if len(spaces) == 1:
        return (parameters, cost), general(*moving)
    small = partial(change, spaces[-2])
    return (parameters, cost), on_support(parameters.gamma, spaces[-2], small, general, *moving)


def on_support(gamma: Array, count: int, small: Callable, general: Callable, *args: Any) -> Any:
    """``small(*args)`` if the support has at most ``count`` blocks, or else ``general(*args)``.

    A batch runs only one of them, which is ``general`` if any member needs that.
    """
    # Without checkpoints, a derivative of each branch would store zeros for all the other keeps.
    is_large = in_any_member(jnp.count_nonzero(gamma) > count)
    return lax.cond(is_large, jax.checkpoint(general), jax.checkpoint(small), *args)


def _change(
    count: int,
    learns_noise: bool,
    problem: Problem,
    solution: Solution,
    moving_problem: Problem,
    moving_noise: Array,
) -> tuple[Parameters, Array]:
    """The tangents of the parameters and the cost, from the ``count`` strongest blocks."""
    gamma, s, q = solution.parameters.gamma, solution.s, solution.q
    blocks = largest(jnp.arctan(gamma * s) + 2 * in_support(gamma, s, q), count)
    local = solution.parameters.take(blocks)
    part, moving_part = jax.jvp(lambda x: x.take(blocks).shortened(), (problem,), (moving_problem,))

    # The unknowns are each γ in units of 1/s, which keeps the Hessian's entries near 1; the
    # logarithms of any learned levels; and those of the prior.
    unit = safe_divide(1, s[blocks])
    shared, unravel = ravel_pytree(
        (jnp.log(local.noise) if learns_noise else unit[:0], local.prior)
    )

    def local_cost(unknowns: Array, part: Problem, noise: Array) -> Array:
        logs, prior = unravel(unknowns[count:])
        point = Parameters(unknowns[:count] * unit, jnp.exp(logs) if learns_noise else noise, prior)
        return cost_of(part, point, moving_factor(part, point))

    unknowns = jnp.concatenate([local.gamma * s[blocks], shared])
    (_, gradient), (cost_change, push) = jax.jvp(
        partial(jax.value_and_grad(local_cost), unknowns),
        (part, local.noise),
        (moving_part, moving_noise),
    )

    def gradient_of(unknowns: Array) -> Array:
        return jax.grad(local_cost)(unknowns, part, local.noise)

    free = [in_support(local.gamma, s[blocks], q[blocks])]
    if problem.series is not None:
        # Under a Temporal prior the Hessian in γ has no short formula.
        hessian = _by_columns(
            gradient_of, unknowns, jnp.append(free[0], jnp.ones(len(shared), bool))
        )
        border = hessian[:, count:]
    elif len(shared):
        border = jax.jacfwd(lambda shared: gradient_of(unknowns.at[count:].set(shared)))(shared)
    else:
        border = jnp.zeros((count, 0), unit.dtype)
    if learns_noise:
        # A level that the solver was taking to zero has a gradient as large as its share of Σ.
        is_falling = (
            unravel(gradient[count:])[0] > 2 * jnp.abs(unravel(diagonal(border[count:]))[0]) / 3
        )
        free.append(((local.noise > 1.001 * problem.least_levels) & ~is_falling).ravel())
    if local.prior is not None:
        free.append(is_free(local.prior, unravel(gradient[count:])[1]).ravel())
    is_unknown = jnp.concatenate(free)

    if problem.series is not None:
        step = -solve_free(hessian, push, is_unknown)
    else:
        whitened = moving_factor(part, local).whitened(part)
        parts = whitened.columns(local) * part.per_atom(jnp.sqrt(unit)), whitened.data, border
        hessian = _hessian(problem.size, count, *parts)
        if solution.runs is not None:
            step = -_solve_tied(hessian, push, is_unknown, solution.runs[blocks])
        else:
            solve = sequential_on_cpu(partial(_solve_leading, problem.size, working_size(problem)))
            step = -solve_free(hessian, push, is_unknown, partial(solve, parts, is_unknown))
    logs, prior = unravel(step[count:])
    moved_gamma = jnp.zeros_like(gamma).at[blocks].add(step[:count] * unit)
    return Parameters(
        moved_gamma, logs * local.noise if learns_noise else moving_noise, prior
    ), cost_change


def _by_columns(function: Callable[[Array], Array], point: Array, is_wanted: Array) -> Array:
    """Some columns of the Jacobian, one at a time, since each needs arrays as large as the data.

    The others are zeros, unless another member of a batch wants them.
    """
    along = jax.linearize(function, point)[1]

    def column(wanted_and_unit: tuple[Array, Array]) -> Array:
        wanted, unit = wanted_and_unit
        return lax.cond(in_any_member(wanted), along, jnp.zeros_like, unit)

    return lax.map(column, (is_wanted, jnp.eye(len(point), dtype=point.dtype))).T


def _solve_tied(hessian: Array, right: Array, free: Array, runs: Array) -> Array:
    """`solve_free`, where the first unknowns are in ``runs``, each of which moves as one."""
    labels = jnp.concatenate([runs, -1 - jnp.arange(len(free) - len(runs), dtype=runs.dtype)])
    is_same = (labels == labels[:, None]) & free & free[:, None]
    # Each run is represented by the first of its members.
    is_first = free & ~jnp.tril(is_same, -1).any(axis=1)
    members = (is_same & is_first).astype(hessian.dtype)
    tied = matmul(members.T, matmul(hessian, members))
    return matvec(members, solve_free(tied, matvec(members.T, right), is_first))


def _hessian(size: int, count: int, columns: Array, data: Array, border: Array) -> Array:
    """In the first ``count`` blocks, and in the shared unknowns, whose columns are ``border``."""
    columns, shared = columns[..., : count * size], border.shape[1]
    inner = curvature(columns, matmul(adjoint(data), columns), size).hessian
    side, corner = border[:count], border[len(border) - shared :]
    return jnp.block([[inner, side], [side.T, corner]])


def _solve_leading(size: int, few: int, parts: tuple, free: Array, right: Array) -> Array:
    """`solve_part`, on a much smaller Hessian if the support is among the first ``few`` blocks."""
    blocks = parts[0].shape[-1] // size

    def solve(count: int) -> Array:
        kept = np.r_[:count, blocks : len(free)]
        found = solve_part(_hessian(size, count, *parts), free[kept], right[kept])
        return jnp.zeros_like(right).at[kept].set(found)

    if 2 * few > blocks:
        return solve(blocks)
    return lax.cond(free[few:blocks].any(), partial(solve, blocks), partial(solve, few))


def solve_free(
    hessian: Array, right: Array, free: Array, solve: Callable[[Array], Array] | None = None
) -> Array:
    """H⁻¹ ``right`` on the free unknowns, and 0 on the others. ``solve`` may do it faster."""
    method = solve or partial(solve_part, hessian, free)

    def product(vector: Array) -> Array:
        return jnp.where(free, matvec(hessian, jnp.where(free, vector, 0)), vector)

    right = jnp.where(free, right, 0)
    return lax.custom_linear_solve(product, right, lambda _, b: method(b), symmetric=True)


def solve_part(hessian: Array, free: ArrayLike, right: Array) -> Array:
    """`solve_free`, without a derivative. An unknown whose diagonal entry is 0 is held too."""
    matrix, scale = equilibrated(hessian, free)
    # Within its tolerance of a flat minimum, a solution can have a slightly indefinite Hessian.
    found = (scale * solve_general(matrix, scale * right[:, None]))[:, 0]
    # Away from a minimum the solve can fail, which must not spoil a zero cotangent.
    return jnp.where(jnp.all(right == 0), 0, found)


def has_derivative(problem: Problem, solution: Solution) -> Array:
    """Whether the support is small enough for `differentiable` to hold."""
    supported = in_support(solution.parameters.gamma, solution.s, solution.q)
    return jnp.count_nonzero(supported) <= derivative_size(problem)


@jax.custom_jvp
def trusted_if(values: Any, trusted: Array, status: Array) -> Any:
    """``values``, with NaN derivatives unless trusted. A zero cotangent still gives exactly 0."""
    return values


@trusted_if.defjvp
def _trusted_jvp(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    _, trusted, status = primals

    def forward(_: Any, tangent: Array) -> Array:
        return jnp.where(trusted, tangent, jnp.nan)

    def backward(_: Any, cotangent: Array) -> Array:
        # Masking a loss of NaN values leaves NaN, not 0, in their cotangent.
        unused = jnp.all((cotangent == 0) | (is_invalid(status) & jnp.isnan(cotangent)))
        return jnp.where(trusted, cotangent, jnp.where(unused, 0, jnp.nan))

    # This is JAX's one public way to give a linear map a transpose of one's own.
    flat, unravel = ravel_pytree(tangents[0])
    guarded = lax.custom_linear_solve(lambda x: x, flat, forward, backward)
    return trusted_if(*primals), unravel(guarded)
