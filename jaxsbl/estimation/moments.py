"""The posterior mean and variance of the amplitudes, at the cost of the support where it can."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsbl.estimation.filters import wiener
from jaxsbl.linalg import (
    abs2,
    adjoint,
    column_sums,
    coordinates,
    identity_like,
    matmul,
    matvec,
    sequential_on_cpu,
    solve_upper,
    span_basis,
)
from jaxsbl.model.frames import whiten_model
from jaxsbl.model.priors import correlation_root, mix_blocks
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.solvers.ridge import if_ridge_holds, ridge_system
from jaxsbl.solvers.selection import largest, ridge_sizes, support_capacity

Moments = tuple[Array, Array]


def moments(problem: Problem, parameters: Parameters) -> Moments:
    """The mean for each column of the problem's data, in its units, and the scaled variance."""
    wide = problem.blocks > 4 * support_capacity(problem)
    return (_of_support if wide or ridge_sizes(problem) else _by_filters)(problem, parameters)


@jax.custom_jvp
@sequential_on_cpu
def _of_support(problem: Problem, parameters: Parameters) -> Moments:
    """On the least of a few numbers of blocks that holds the support."""
    method = _by_ridge if ridge_sizes(problem) else _by_filters
    sizes = ridge_sizes(problem) or [support_capacity(problem)]
    order = largest(parameters.gamma > 0, sizes[-1])
    branches = [partial(_on_blocks, method, order[:size]) for size in sizes]
    outgrown = jnp.count_nonzero(parameters.gamma) > np.array(sizes)
    return lax.switch(outgrown.sum(), [*branches, _by_filters], problem, parameters)


@_of_support.defjvp
def _support_jvp(primals: tuple, tangents: tuple) -> tuple:
    """A γ of zero has a derivative too, but only its atoms' parts in the support's span count."""
    problem, parameters = primals
    if not (sizes := ridge_sizes(problem)):
        return jax.jvp(_by_filters, primals, tangents)
    basis = span_basis(problem.take(largest(parameters.gamma > 0, sizes[-1])).joined())

    def in_span(problem: Problem, parameters: Parameters) -> Moments:
        return _by_filters(problem.projected(basis), parameters)

    either = partial(if_ridge_holds, problem, parameters.gamma, in_span, _by_filters)
    return jax.jvp(either, primals, tangents)


def _on_blocks(
    method: Callable[..., Moments], blocks: Array, problem: Problem, parameters: Parameters
) -> Moments:
    def spread(values: Array) -> Array:
        shape = len(values), problem.blocks * problem.size, *values.shape[2:]
        return jnp.zeros(shape, values.dtype).at[:, problem.atoms_of(blocks)].set(values)

    return jax.tree.map(spread, method(problem.take(blocks), parameters.take(blocks)))


def _by_ridge(problem: Problem, parameters: Parameters) -> Moments:
    """By least squares. With R from the ridge system, R⁻¹ is a root of the covariance of x/√γ."""
    system = ridge_system(problem, parameters)
    atoms = system.shape[-1]
    targets = jnp.pad(problem.data, ((0, 0), (0, atoms), (0, 0))) / jnp.sqrt(parameters.noise)
    rows = coordinates(jnp.concatenate([system, targets], -1))[:, :atoms]
    factor, inside = jnp.split(rows, [atoms], -1)
    # Substituting for the mean too keeps digits that a product with R⁻¹ would lose.
    solved = solve_upper(factor, jnp.concatenate([identity_like(factor), inside], -1))
    if parameters.rho is not None:
        solved = mix_blocks(solved.mT, correlation_root(problem.size, parameters.rho).T).mT
    solved *= problem.per_atom(jnp.sqrt(parameters.gamma))[:, None]
    return solved[..., atoms:], abs2(solved[..., :atoms]).sum(axis=-1)


def _by_filters(problem: Problem, parameters: Parameters) -> Moments:
    problem = problem.shortened()
    frame = whiten_model(problem, parameters).matrix
    columns = problem.columns(frame, None)
    filters, _ = wiener(problem, parameters, columns)
    mean = matmul(adjoint(filters), matmul(frame, problem.data))
    return mean, _variance(problem, parameters, frame, columns, filters)


def _variance(
    problem: Problem, parameters: Parameters, frame: Array, columns: Array, filters: Array
) -> Array:
    prior = problem.per_atom(parameters.gamma)
    explained = column_sums(abs2(filters))

    # Prior less explained loses every digit for the atoms that the data pins down. Their variance
    # is also their filter's mean square error: noise passed, plus signal leaked or lost.
    shares = lax.stop_gradient(explained / jnp.where(prior > 0, prior, 1))
    pinned = lax.top_k(shares, min(problem.sensors, len(prior)))[1]
    chosen = adjoint(jnp.take_along_axis(filters, pinned[:, None, :], axis=2))
    errors = matmul(chosen, columns) - (pinned[..., None] == jnp.arange(len(prior)))
    if parameters.rho is not None:
        errors = mix_blocks(errors, correlation_root(problem.size, parameters.rho))
    passed = parameters.noise[:, None] * abs2(matmul(chosen, frame)).sum(axis=-1)
    exact = passed + matvec(abs2(errors), prior)
    # A maximum with 0 would halve the derivative at γ = 0.
    rest = jnp.where(explained > prior, 0, prior - explained)
    return jnp.put_along_axis(rest, pinned, exact, 1, inplace=False)
