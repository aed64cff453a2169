"""Regression on features and targets that are far from zero, beside a constant atom.

A feature such as the year is almost parallel to that intercept. Its slope can be used only if the
intercept's γ is large enough to cancel its mean, and no small change leads there from where both
are small. So a start is found for the centred problem, and the intercept is given the γ to match.
"""

from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax

from jaxsbl.linalg import abs2, adjoint, largest, matmul, safe_divide
from jaxsbl.model.problem import Problem

# Single precision cannot cancel the mean of a feature that varies by less than this share of it.
_LEAST_VARIATION = 3e-3


def with_constants(problem: Problem, measured: Array) -> tuple[Problem, Array]:
    """The problem with `Dictionary.constants`, and whether one has a very nearly constant partner.

    The constant steering vector of an array's broadside is a direction like any other, so only a
    real dictionary has an intercept. ``measured`` marks the user's sensors.
    """
    atoms = lax.stop_gradient(problem.dictionary.matrix)
    if jnp.iscomplexobj(atoms):
        return problem, jnp.array(False)
    rows = largest(measured, min(3, len(measured)))

    def compare_all_rows() -> tuple[Array, Array]:
        values = atoms.astype(jnp.result_type(atoms, float))
        first = values[:, rows[:1]]
        size = jnp.abs(first).min(axis=(0, 1))
        variation = jnp.where(measured[:, None], jnp.abs(values - first), 0).max(axis=(0, 1))
        constants = (variation == 0) & (size > 0)
        nearly = (variation > 0) & (variation < _LEAST_VARIATION * size)
        return constants, constants.any() & nearly.any()

    # Three rows rule out most dictionaries, which spares a pass over a large one.
    some = atoms[0, rows]
    alike = jnp.all((some == some[0]) & (some != 0), axis=0) & measured[rows].all()
    constants, barely_varies = lax.cond(alike.any(), compare_all_rows, lambda: (alike, False))
    dictionary = replace(problem.dictionary, constants=constants)
    return replace(problem, dictionary=dictionary), barely_varies


def centred(problem: Problem, columns: Array) -> Array:
    """Whitened columns, less their parts along the intercept if there is one."""
    if problem.dictionary.constants is None:
        return columns
    intercept, averager = _intercept(problem)
    return columns - intercept * matmul(averager, columns)


def about_intercept(problem: Problem, start: Callable[[Problem], Array]) -> Array:
    """The γ that ``start`` gives the centred problem, with the means in the intercept's."""
    constants = problem.dictionary.constants
    if constants is None:
        return start(problem)
    intercept, averager = _intercept(problem)
    joined = problem.joined()
    means = matmul(averager, joined)
    columns, data = jnp.split(joined - intercept * means, [len(constants)], axis=-1)
    dictionary = problem.dictionary.holding(jnp.where(constants, 0, columns))
    gamma = start(replace(problem, dictionary=dictionary, data=data))

    # The variance of the mean that the atoms bring, and the square of the data's own.
    variances = jnp.pad(problem.per_atom(gamma), (0, data.shape[-1]), constant_values=1)
    needed = jnp.sum(variances * abs2(means)) / problem.bins
    return gamma.at[constants.argmax() // problem.size].add(needed)


def _intercept(problem: Problem) -> tuple[Array, Array]:
    """The first constant atom, whitened, and the row that gives the multiple of it in a column.

    Without a constant atom, both are zeros.
    """
    constants = problem.dictionary.constants
    assert constants is not None
    first = replace(problem.dictionary, size=1).take(constants.argmax(keepdims=True))
    intercept = first.columns() * constants.any()
    return intercept, safe_divide(adjoint(intercept), abs2(intercept).sum(axis=1, keepdims=True))
