"""Finding the *frame* T that whitens Σ, with T Σ Tᴴ = I. Every frame is lower triangular."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsbl.linalg import (
    Whitener,
    cholesky_whitener,
    diagonal,
    epsilon,
    follow_whitened,
    gram,
    identity_like,
    inflation,
    is_well_conditioned,
    matmul,
    replicated,
    times_adjoint,
)
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.model.tiling import is_large

_SUPPORT_TILE = 256
# In a dictionary with no more entries than this, finding the support takes as long as using all.
_FEW_ENTRIES = 2**15

# Two passes gain a factor near 1/epsilon in the condition number, so this covers a float's range.
_MAX_PASSES = 48


class View(NamedTuple):
    """A frame, and maybe the atoms in it: one product then serves a scan, a step and the next Σ."""

    frame: Array
    """Of shape (bins, sensors, sensors)."""
    atoms: Array | None = None

    @property
    def whitener(self) -> Whitener:
        return Whitener(self.frame, -2 * jnp.log(diagonal(self.frame)).sum(axis=-1))

    def of(self, problem: Problem) -> Problem:
        """`Problem.whitened`, without multiplying again."""
        whitened = problem.whitened(self.frame)
        if self.atoms is None:
            return whitened
        unit = jnp.ones(self.frame.shape[:2], self.frame.real.dtype)
        return replace(whitened, dictionary=self.atoms, whitener=unit)


def view_in(problem: Problem, frame: Array | None = None) -> View:
    """The view in a frame, by default the data's own. It holds the atoms unless they are many."""
    atoms = None if is_large(problem) else problem.columns(frame, None)
    return View(problem.identity if frame is None else frame, atoms)


def whiten_model(problem: Problem, parameters: Parameters, near: Array | None = None) -> Whitener:
    """The whitener of Σ. It visits only the support, unless it is differentiated.

    ``near``, the frame of a nearby point, saves work at high SNR.
    """
    start = View(problem.identity if near is None else near)
    view = refine_view(*lax.stop_gradient((problem, parameters, start)))
    whitened = _noise_term(parameters, view) + _signal_term(view.of(problem), parameters)
    return follow_whitened(view.whitener, whitened)


def refine_view(problem: Problem, parameters: Parameters, view: View) -> View:
    """Factor Σ in the frame of the last attempt, until it is well conditioned there.

    One pass serves at low SNR, or from a nearby point. It is not differentiable.
    """

    def refine(carry: tuple) -> tuple:
        view, shifted, passes, _ = carry
        matrix = covariance(problem, parameters, view)
        step = rough_frame(matrix, shifted)
        failed = ~jnp.isfinite(inflation(matrix, step).sum(axis=-1))
        rough = ~is_well_conditioned(matrix, step)
        frame = jnp.where(failed[:, None, None], view.frame, matmul(step, view.frame))
        view = View(frame) if view.atoms is None else view_in(problem, frame)
        return view, failed, passes + 1, jnp.any(failed | shifted | rough)

    carry = view, jnp.zeros(len(view.frame), bool), 0, True
    return lax.while_loop(lambda carry: carry[3] & (carry[2] < _MAX_PASSES), refine, carry)[0]


def rough_frame(matrix: Array, shifted: ArrayLike = True) -> Array:
    """The frame of ``matrix`` plus a shift of its diagonal that keeps rounding from failing."""
    shift = jnp.where(shifted, 4 * epsilon(matrix) * diagonal(matrix).sum(axis=-1), 0)
    return cholesky_whitener(matrix + shift[:, None, None] * identity_like(matrix)).matrix


def covariance(problem: Problem, parameters: Parameters, view: View) -> Array:
    """Σ in the frame of ``view``, at the cost of the support alone."""

    def term(part: Problem, gamma: Array) -> Array:
        return _signal_term(part, parameters._replace(gamma=gamma))

    return sum_over_support(view.of(problem), parameters.gamma, term, _noise_term(parameters, view))


def _noise_term(parameters: Parameters, view: View) -> Array:
    return parameters.noise[:, None, None] * gram(view.frame)


def _signal_term(problem: Problem, parameters: Parameters) -> Array:
    columns = problem.columns(None, parameters.rho)
    return times_adjoint(columns * problem.per_atom(parameters.gamma), columns)


def sum_over_support(
    problem: Problem, gamma: Array, term: Callable[[Problem, Array], Array], start: Array
) -> Array:
    """Add to ``start`` a term that is linear in γ, in as many tiles as the non-zero blocks fill."""
    tile = -(-min(max(32, 5 * problem.sensors // 4), _SUPPORT_TILE) // problem.size)
    if problem.blocks < 2 * tile or problem.dictionary.size <= _FEW_ENTRIES:
        return start + term(problem, gamma)
    # Split across devices, the running sum in nonzero takes quadratic time.
    gamma = replicated(gamma, problem.dictionary)
    (support,) = jnp.nonzero(gamma, size=problem.blocks + tile, fill_value=problem.blocks)

    def add_tile(number: Array, total: Array) -> Array:
        blocks = lax.dynamic_slice_in_dim(support, number * tile, tile)
        return total + term(problem.take(blocks), gamma.at[blocks].get(mode="fill", fill_value=0))

    return lax.fori_loop(0, -(-jnp.count_nonzero(gamma) // tile), add_tile, start)
