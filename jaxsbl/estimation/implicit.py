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

from jaxsbl.estimation.pruning import leading_blocks
from jaxsbl.linalg import (
    adjoint,
    diagonal,
    epsilon,
    identity_like,
    matmul,
    matvec,
    safe_divide,
    safe_sqrt,
    sequential_on_cpu,
    solve_general,
)
from jaxsbl.model.curvature import curvature
from jaxsbl.model.evidence import cost_of, in_support
from jaxsbl.model.frames import whiten_model
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.model.status import is_invalid
from jaxsbl.solvers.driver import Solution
from jaxsbl.solvers.ridge import with_capacity
from jaxsbl.solvers.selection import support_capacity, working_size
from jaxsbl.solvers.shared import is_free, rho_bounds


def differentiable(
    problem: Problem, given: Parameters, solution: Solution
) -> tuple[Parameters, Array]:
    """The solution's parameters and cost, as functions of the problem and the noise and ρ given."""
    return with_capacity(problem, solution.parameters.gamma, _follow, problem, given, solution)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _follow(
    capacity: int, problem: Problem, given: Parameters, solution: Solution
) -> tuple[Parameters, Array]:
    return solution.parameters, solution.cost


@_follow.defjvp
def _solution_jvp(capacity: int, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    problem, _, solution = primals
    parameters, cost = _follow(capacity, *primals)
    blocks = leading_blocks(solution, capacity)
    local = parameters.take(blocks)
    leaders, moving_leaders = jax.jvp(
        lambda problem: problem.take(blocks).shortened(), primals[:1], tangents[:1]
    )

    # Each γ is measured in units of 1/s, which keeps the Hessian's entries near 1.
    unit = safe_divide(1, solution.s[blocks])
    learned = "rho" if problem.learn_rho else "noise" if problem.learn_noise else None
    shared, unravel = ravel_pytree(getattr(local, learned) if learned else unit[:0])

    def assemble(unknowns: Array, others: Parameters) -> Parameters:
        values = {learned: unravel(unknowns[len(blocks) :])} if learned else {}
        return others._replace(gamma=unknowns[: len(blocks)] * unit, **values)

    def local_cost(unknowns: Array, leaders: Problem, others: Parameters) -> Array:
        point = assemble(unknowns, others)
        return cost_of(leaders, point, whiten_model(leaders, point))

    unknowns = jnp.concatenate([local.gamma * solution.s[blocks], shared])
    given = tangents[1].take(blocks)
    (_, gradient), (cost_change, push) = jax.jvp(
        lambda *others: jax.value_and_grad(local_cost)(unknowns, *others),
        (leaders, local),
        (moving_leaders, given),
    )

    free = in_support(local.gamma, solution.s[blocks], solution.q[blocks])
    border = jnp.zeros((len(blocks), 0), unit.dtype)
    if learned:
        border = jax.jacfwd(
            lambda shared: jax.grad(local_cost)(
                unknowns.at[len(blocks) :].set(shared), leaders, local
            )
        )(shared)
        free = jnp.concatenate([free, _shared_free(leaders, local, gradient[len(blocks) :])])

    frame = whiten_model(leaders, local).matrix
    columns = leaders.columns(frame, local.rho) * leaders.per_atom(jnp.sqrt(unit))
    parts = columns, matmul(frame, leaders.data), border
    solve = sequential_on_cpu(partial(_solve_leading, problem.size, working_size(problem)))
    hessian = _hessian(problem.size, len(blocks), *parts)
    change = assemble(-solve_free(hessian, push, free, partial(solve, parts, free)), given)
    change = change._replace(gamma=jnp.zeros_like(parameters.gamma).at[blocks].add(change.gamma))
    return (parameters, cost), (change, cost_change)


def _hessian(size: int, count: int, columns: Array, data: Array, border: Array) -> Array:
    """In the first ``count`` blocks, and in the shared unknowns, whose columns are ``border``."""
    columns, shared = columns[..., : count * size], border.shape[1]
    inner = curvature(columns, matmul(adjoint(data), columns), size).hessian
    side, corner = border[:count], border[len(border) - shared :]
    return jnp.block([[inner, side], [side.T, corner]])


def _solve_leading(size: int, few: int, parts: tuple, free: Array, right: Array) -> Array:
    """`_solve_part`, on a much smaller Hessian if the support is among the first ``few`` blocks."""
    blocks = parts[0].shape[-1] // size

    def solve(count: int) -> Array:
        kept = np.r_[:count, blocks : len(free)]
        found = _solve_part(_hessian(size, count, *parts), free[kept], right[kept])
        return jnp.zeros_like(right).at[kept].set(found)

    if 2 * few > blocks:
        return solve(blocks)
    return lax.cond(free[few:blocks].any(), partial(solve, blocks), partial(solve, few))


def _shared_free(problem: Problem, parameters: Parameters, gradient: Array) -> Array:
    """Whether the learned ρ, or else each learned noise, is not held at a bound."""
    if problem.learn_rho and parameters.rho is not None:
        return is_free(-gradient, *rho_bounds(parameters.rho))
    lower = problem.least_noise / parameters.noise
    return is_free(gradient, lower, jnp.full_like(lower, jnp.inf))


def solve_free(
    hessian: Array, right: Array, free: Array, solve: Callable[[Array], Array] | None = None
) -> Array:
    """H⁻¹ ``right`` on the free unknowns, and 0 on the others. ``solve`` may do it faster."""
    method = solve or partial(_solve_part, hessian, free)

    def product(vector: Array) -> Array:
        return jnp.where(free, matvec(hessian, jnp.where(free, vector, 0)), vector)

    right = jnp.where(free, right, 0)
    return lax.custom_linear_solve(product, right, lambda _, b: method(b), symmetric=True)


def _solve_part(hessian: Array, free: Array, right: Array) -> Array:
    scale = free * safe_divide(1, safe_sqrt(jnp.abs(diagonal(hessian))))
    # Duplicate columns leave H singular, and share the change between them.
    ridge = jnp.where(scale > 0, 32 * epsilon(hessian), 1)
    matrix = hessian * scale * scale[:, None] + ridge * identity_like(hessian)
    # Within its tolerance of a flat minimum, a solution can have a slightly indefinite Hessian.
    found = scale * solve_general(matrix, (scale * right)[:, None])[:, 0]
    # Away from a minimum the solve can fail, which must not spoil a zero cotangent.
    return jnp.where(jnp.all(right == 0), 0, found)


def has_derivative(problem: Problem, solution: Solution) -> Array:
    """Whether the support is small enough for `differentiable` to hold."""
    supported = in_support(solution.parameters.gamma, solution.s, solution.q)
    return jnp.count_nonzero(supported) <= support_capacity(problem)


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
