"""The posterior mean and variance of the amplitudes, at the cost of the support where it can."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsbl.estimation.filters import wiener
from jaxsbl.estimation.implicit import on_support
from jaxsbl.linalg import (
    abs2,
    adjoint,
    column_sums,
    coordinates,
    diagonal,
    identity_like,
    is_direct,
    largest,
    matmul,
    matvec,
    sequential_on_cpu,
    solve_upper,
    span_basis,
)
from jaxsbl.model import filtering
from jaxsbl.model.factors import differentiable_factor, ridge_system
from jaxsbl.model.inputs import Inputs
from jaxsbl.model.priors import mix_blocks
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.model.temporal import TemporalFactor, over_time
from jaxsbl.solvers.selection import capacities

Moments = tuple[Array, Array]


def support_counts(inputs: Inputs, gamma: Array) -> tuple[int, ...]:
    """The numbers of blocks for `moments` to work on, of which the last holds the support."""
    sensors, size = inputs.dictionary.shape[-2], inputs.prior.size
    counts = capacities(inputs.dictionary.shape, size, inputs.width)
    if inputs.blocks * size > 32 * sensors:
        # A transformed call compiles every count, so it does without the smaller.
        counts = [-(-multiple * sensors // size) for multiple in ((1, 6) if is_direct() else (6,))]
    counts.append(inputs.blocks)
    if not is_direct():
        return tuple(counts)
    # A direct call knows its support, and so compiles only the size that it needs.
    used = np.count_nonzero(gamma)
    return tuple(count for count in counts if count >= used)[:1]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def moments(counts: tuple[int, ...], problem: Problem, parameters: Parameters) -> Moments:
    """The mean for each column of the problem's data, in its units, and the scaled variance."""
    if counts == (problem.blocks,):
        return _by_filters(problem, parameters)
    return sequential_on_cpu(partial(_of_support, counts))(problem, parameters)


@moments.defjvp
def _moments_jvp(counts: tuple[int, ...], primals: tuple, tangents: tuple) -> tuple:
    """A γ of zero has a derivative too, but only its atoms' parts in the support's span count."""
    problem, parameters = primals
    count = max((count for count in counts if count < problem.blocks), default=problem.sensors)
    if not _suits_ridge(problem, count):
        return jax.jvp(_by_filters, primals, tangents)
    basis = span_basis(problem.take(largest(parameters.gamma > 0, count)).joined())

    def in_span(problem: Problem, parameters: Parameters) -> Moments:
        return _by_filters(problem.projected(basis), parameters)

    either = partial(on_support, parameters.gamma, count, in_span, _by_filters)
    return jax.jvp(either, primals, tangents)


def moments_in_time(counts: tuple[int, ...], problem: Problem, parameters: Parameters) -> Moments:
    """`moments` under a `Temporal` prior, of the problem's series. Each snapshot has a variance."""
    # The mean of single snapshots is not needed, nor are rows that no atom reaches.
    variance = moments(
        counts, replace(problem, data=problem.data[..., :0], series=None), parameters
    )[1]
    problem = problem.shortened()
    factor = over_time(problem, parameters, differentiable_factor(problem, parameters))
    squares = abs2(mean_filters(problem, parameters, factor.rows))
    added = matmul(squares.mT, filtering.added_variance(factor.channels))
    return mean_in_time(problem, parameters, factor), variance[..., None] + added


def mean_in_time(problem: Problem, parameters: Parameters, factor: TemporalFactor) -> Array:
    """The posterior mean for the series that a factor has filtered."""
    smoothed = filtering.coloured(factor.channels.process, factor.scores.signal)
    return matmul(adjoint(mean_filters(problem, parameters, factor.rows)), smoothed)


def mean_filters(problem: Problem, parameters: Parameters, whitener: Array) -> Array:
    """`wiener`, for any matrix that whitens by Σ."""
    return wiener(problem, parameters, problem.dictionary.mapped(whitener).columns())[0]


def _suits_ridge(problem: Problem, count: int) -> bool:
    return count * problem.size < problem.sensors


def _of_support(counts: tuple[int, ...], problem: Problem, parameters: Parameters) -> Moments:
    """On the least of the ``counts`` of blocks that holds the support."""

    def on_blocks(count: int) -> Moments:
        if count == problem.blocks:
            return _by_filters(problem, parameters)
        blocks = largest(parameters.gamma > 0, count)
        atoms = problem.dictionary.atoms_of(blocks)

        def spread(values: Array) -> Array:
            shape = len(values), problem.blocks * problem.size, *values.shape[2:]
            return jnp.zeros(shape, values.dtype).at[:, atoms].set(values, unique_indices=True)

        method = _by_ridge if _suits_ridge(problem, count) else _by_filters
        return jax.tree.map(spread, method(problem.take(blocks), parameters.take(blocks)))

    branches = [partial(on_blocks, count) for count in counts]
    outgrown = jnp.count_nonzero(parameters.gamma) > np.array(counts[:-1])
    return lax.switch(outgrown.sum(), branches)


def _by_ridge(problem: Problem, parameters: Parameters) -> Moments:
    """By least squares. With R from the ridge system, R⁻¹ is a root of the covariance of x/√γ."""
    system = ridge_system(problem, parameters)
    atoms = system.shape[-1]
    targets = jnp.pad(problem.data, ((0, 0), (0, atoms), (0, 0))) / jnp.sqrt(parameters.noise)
    rows = coordinates(jnp.concatenate([system, targets], -1))[:, :atoms]
    factor, inside = jnp.split(rows, [atoms], -1)
    # Substituting for the mean too keeps digits that a product with R⁻¹ would lose.
    solved = solve_upper(factor, jnp.concatenate([identity_like(factor), inside], -1))
    solved = adjoint(mix_blocks(adjoint(solved), _adjoint_root(problem, parameters)))
    solved *= problem.per_atom(jnp.sqrt(parameters.gamma))[:, None]
    return solved[..., atoms:], abs2(solved[..., :atoms]).sum(axis=-1)


def _adjoint_root(problem: Problem, parameters: Parameters) -> Array | None:
    return jax.tree.map(adjoint, problem.prior.root(parameters.prior))


def _by_filters(problem: Problem, parameters: Parameters) -> Moments:
    problem = problem.shortened()
    whitener = differentiable_factor(problem, parameters).matrix
    columns = problem.dictionary.mapped(whitener).columns()
    filters, _ = wiener(problem, parameters, columns)
    mean = matmul(adjoint(filters), matmul(whitener, problem.data))
    return mean, _variance(problem, parameters, whitener, columns, filters)


def _variance(
    problem: Problem, parameters: Parameters, whitener: Array, columns: Array, filters: Array
) -> Array:
    gamma, correlation = (
        problem.per_atom(parameters.gamma),
        problem.prior.correlation(parameters.prior),
    )
    prior = (
        gamma if correlation is None else gamma * jnp.tile(diagonal(correlation), problem.blocks)
    )
    explained = column_sums(abs2(filters))

    # Prior less explained loses every digit for the atoms that the data pins down. Their variance
    # is also their filter's mean square error: noise passed, plus signal leaked or lost.
    shares = lax.stop_gradient(explained / jnp.where(prior > 0, prior, 1))
    pinned = lax.top_k(shares, min(problem.sensors, len(prior)))[1]
    chosen = adjoint(jnp.take_along_axis(filters, pinned[:, None, :], axis=2))
    errors = matmul(chosen, columns) - (pinned[..., None] == jnp.arange(len(prior)))
    errors = mix_blocks(errors, problem.prior.root(parameters.prior))
    passed = parameters.noise[:, None] * abs2(matmul(chosen, whitener)).sum(axis=-1)
    exact = passed + matvec(abs2(errors), gamma)
    # A maximum with 0 would halve the derivative at γ = 0.
    rest = jnp.where(explained > prior, 0, prior - explained)
    return jnp.put_along_axis(rest, pinned, exact, 1, inplace=False)
