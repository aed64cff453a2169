"""Regression on features and targets that are far from zero, beside a constant atom.

A feature such as the year is almost parallel to that intercept. Its slope can be used only if the
intercept's γ is large enough to cancel its mean, and no small change leads there from where both
are small. So a start is found for the centred problem, and the intercept is given the γ to match.
"""

from collections.abc import Callable
from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax

from jaxsbl.linalg import abs2, adjoint, matmul, safe_divide
from jaxsbl.model.problem import Problem
from jaxsbl.model.whitening import whiten

# Single precision cannot cancel the mean of a feature that varies by less than this share of it.
_LEAST_VARIATION = 3e-3


def find_constants(dictionary: Array) -> tuple[Array | None, Array]:
    """`Problem.constants`, and whether there is one beside an atom that is very nearly constant.

    The constant steering vector of an array's broadside is a direction like any other, so only a
    real dictionary has an intercept.
    """
    if jnp.iscomplexobj(dictionary) or dictionary.shape[1] == 1:
        return None, jnp.array(False)
    atoms = lax.stop_gradient(dictionary)

    def compare_all_rows() -> tuple[Array, Array]:
        values = atoms.astype(jnp.result_type(atoms, float))
        size = jnp.abs(values[:, 0]).min(axis=0)
        variation = jnp.abs(values - values[:, :1]).max(axis=(0, 1))
        constants = (variation == 0) & (size > 0)
        nearly = (variation > 0) & (variation < _LEAST_VARIATION * size)
        return constants, constants.any() & nearly.any()

    # Three rows rule out most dictionaries, which spares a pass over a large one.
    first, middle, last = atoms[0, 0], atoms[0, atoms.shape[1] // 2], atoms[0, -1]
    alike = (first != 0) & (first == middle) & (first == last)
    return lax.cond(alike.any(), compare_all_rows, lambda: (alike, alike.any()))


def centred(problem: Problem, columns: Array) -> Array:
    """Whitened columns, less their parts along the intercept if there is one."""
    if problem.constants is None:
        return columns
    intercept = whiten(problem.whitener, _intercept(problem))
    return columns - intercept * matmul(_averager(intercept), columns)


def about_intercept(problem: Problem, start: Callable[[Problem], Array]) -> Array:
    """The γ that ``start`` gives the centred problem, with the means in the intercept's."""
    if problem.constants is None:
        return start(problem)
    atom = _intercept(problem)
    averager = _averager(whiten(problem.whitener, atom))
    atom_means = problem.columns(averager, None)
    dictionary = jnp.where(problem.constants, 0, problem.dictionary - atom * atom_means)
    data = centred(problem, problem.data)
    gamma = start(replace(problem, dictionary=dictionary, data=data, constants=None))

    # The variance of the mean that the atoms bring, and the square of the data's own.
    brought = jnp.sum(gamma * problem.per_block(abs2(atom_means)))
    needed = (brought + jnp.sum(abs2(matmul(averager, problem.data)))) / len(data)
    return gamma.at[problem.constants.argmax() // problem.size].add(needed)


def _intercept(problem: Problem) -> Array:
    """The first constant atom, or else zeros, of shape (bins, sensors, 1)."""
    assert problem.constants is not None
    first = jnp.take(problem.dictionary, problem.constants.argmax(keepdims=True), 2, mode="clip")
    return (first * problem.constants.any()).astype(problem.data.dtype)


def _averager(intercept: Array) -> Array:
    """The row that takes a whitened column to its mean: the multiple of the intercept in it."""
    return safe_divide(adjoint(intercept), abs2(intercept).sum(axis=1, keepdims=True))
