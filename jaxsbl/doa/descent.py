"""Damped steps on a model of a few sources, until they promise no more."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsbl.doa.manifold import Scene
from jaxsbl.doa.region import Region
from jaxsbl.linalg import (
    diagonal,
    epsilon,
    safe_sqrt,
    select,
)
from jaxsbl.solvers.damping import Attempt, Descent, Quadratic, descend, newton_step

# While searching, a refinement ends at this promise in nats, or after this many steps.
_ROUGH, _ROUGH_STEPS = 0.1, 20
_FINE_STEPS = 300
# A rough refinement usually takes this many attempts, so a batch on an accelerator takes as many.
_PACE = 3


class Fitting(Protocol):
    """A way to fit a model of a few sources to a scene."""

    @property
    def scene(self) -> Scene: ...

    def evaluate(self, model: Any) -> Any:
        """Anything with a ``cost`` in nats, and the ``rounding`` of that."""

    def step(self, model: Any, here: Any, damping: Array) -> tuple[Any, Array]:
        """A model that should be better, and the fall in cost that the gradient promises."""


class Refined(NamedTuple):
    model: Any
    evaluation: Any
    converged: Array


def unrefined(method: Fitting, model: Any) -> Refined:
    """A model that has yet to be evaluated, and so has an infinite cost and no gradient."""
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(method.evaluate, model))
    return Refined(model, blank._replace(cost=blank.cost + jnp.inf), jnp.array(False))


def refine(method: Fitting, model: Any, is_last: Array) -> Refined:
    """Descend from a model: roughly, or if it ``is_last`` as far as the precision allows.

    The first attempt has nothing to step by, and so evaluates the start. That is then traced once.
    """
    first = unrefined(method, model)
    tol = jnp.where(is_last, 10 * epsilon(first.evaluation.cost) ** 0.75, _ROUGH)
    most_steps = jnp.where(is_last, _FINE_STEPS, _ROUGH_STEPS)

    def attempt(state: Descent) -> Attempt:
        model, here, _ = state.point
        trial, promise = method.step(model, here, state.damping)
        promise *= 1 + state.damping
        is_close = (state.steps > 0) & (promise < tol)
        there = lax.cond(is_close, lambda: here, lambda: method.evaluate(trial))
        is_useful = there.cost < here.cost - promise / 8
        is_hidden = ~is_useful & (promise < 4 * here.rounding)
        is_lower = there.cost < here.cost + is_hidden * here.rounding
        converged = is_close | is_hidden
        point = select(is_lower & ~is_close, (trial, there), (model, here))
        return Attempt(Refined(*point, converged), is_lower | converged, is_useful, state.damping)

    def unfinished(state: Descent) -> Array:
        return ~state.point.converged & (state.steps < most_steps)

    return descend(method.scene.problem, first, attempt, unfinished, _PACE).point


def coordinate_step(
    region: Region, coordinates: Array, gradient: Array, information: Array, damping: Array
) -> Array:
    """A damped step in the flattened coordinates, given their Fisher information."""
    hessian = information + jnp.diag(region.bend(coordinates, gradient))
    # The gradient holds back a coordinate on which the cost hardly depends, as at endfire.
    norms = safe_sqrt(diagonal(hessian) + jnp.abs(gradient))
    return newton_step(Quadratic(gradient, hessian, None, norms, None), damping).change
