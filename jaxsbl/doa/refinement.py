"""Newton's method in the directions and powers of a few sources, and in the noise."""

from collections.abc import Callable
from dataclasses import field, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsbl.doa.region import Region
from jaxsbl.doa.waves import phase_rounding, plane_waves
from jaxsbl.estimation.implicit import solve_free
from jaxsbl.linalg import (
    abs2,
    adjoint,
    diagonal,
    epsilon,
    gram,
    identity_like,
    inner,
    matmul,
    matvec,
    safe_sqrt,
    select,
)
from jaxsbl.model.evidence import cost_of
from jaxsbl.model.factors import SensorFactor, differentiable_factor, noise_term
from jaxsbl.model.parts import STATIC, pytree
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.model.scaling import ZERO_NOISE
from jaxsbl.solvers.damping import Attempt, Descent, Quadratic, descend, newton_step

_LONGEST_STEP = 3.0


class Sources(NamedTuple):
    """A fixed number of places for sources, and the noise."""

    unknowns: Array
    """For each place, log γ and then its coordinates in the region."""
    log_noise: Array
    """For each bin, of the noise above the least that the precision resolves."""
    present: Array

    @property
    def number(self) -> Array:
        return jnp.count_nonzero(self.present)

    @property
    def gamma(self) -> Array:
        return jnp.where(self.present, jnp.exp(self.unknowns[:, 0]), 0)

    def moved(self, step: Array) -> "Sources":
        unknowns, log_noise = jnp.split(step, [self.unknowns.size])
        unknowns = self.unknowns + unknowns.reshape(self.unknowns.shape)
        return Sources(unknowns, self.log_noise + log_noise, self.present)


@pytree
class Scene:
    """An array and its data."""

    problem: Problem
    """Over the grid."""
    noise: Array
    """As given, or else the data's mean power."""
    positions: Array
    wavelengths: Array
    region: Region
    learns_noise: bool = field(metadata=STATIC)

    def at(self, sources: Sources) -> tuple[Problem, Parameters]:
        """The problem whose atoms are the sources."""
        directions = self.region.directions(sources.unknowns[:, 1:])
        waves = plane_waves(self.positions, directions, self.wavelengths)
        dictionary = replace(self.problem.dictionary, matrix=waves)
        parameters = Parameters(sources.gamma, self.noise_with(sources), None)
        return replace(self.problem, dictionary=dictionary), parameters

    def noise_with(self, sources: Sources) -> Array:
        """The noise of each bin, learned or given."""
        if not self.learns_noise:
            return self.noise
        return ZERO_NOISE * self.problem.least_noise + jnp.exp(sources.log_noise)


class Expansion(NamedTuple):
    """The cost to second order, in the order of `Sources.moved`."""

    factor: SensorFactor
    cost: Array
    gradient: Array
    hessian: Array
    fisher: Array
    """The diagonal of the Fisher information, or 0 for an unknown that is held."""


@partial(jax.jit, inline=True)
def expand(scene: Scene, sources: Sources, near: Array) -> Expansion:
    """Differentiate the cost, using that each unknown changes the whitened Σ by u vᴴ + v uᴴ."""
    problem, parameters = scene.at(sources)
    factor, (places, each) = (
        differentiable_factor(problem, parameters, near),
        sources.unknowns.shape,
    )
    sample = gram(factor.whiten(problem.data))
    misfit = identity_like(sample) - sample
    first, second = _log_derivatives(scene, sources)
    transform = jnp.asarray(problem.dictionary.mapped(factor.matrix).whitener)
    roots = problem.dictionary.matrix * safe_sqrt(sources.gamma)
    u = matmul(transform, (roots[..., None] * first).reshape(*roots.shape[:2], -1))
    v = matmul(transform, roots)
    learned = parameters._replace(noise=jnp.exp(sources.log_noise) * scene.learns_noise)
    noise = noise_term(problem, learned, factor.matrix) * problem.measured[..., None]

    def spread(a: Array) -> Array:
        """From places to unknowns, along the last axis."""
        return jnp.repeat(a, each, axis=-1)

    def products(left: Array, right: Array) -> tuple[Array, Array, Array, Array]:
        upper, lower = jnp.split(matmul(adjoint(left), right), [places * each], axis=-2)
        rows = upper, jnp.repeat(lower, each, axis=-2)
        (uu, uv), (vu, vv) = (jnp.split(row, [places * each], axis=-1) for row in rows)
        return uu, spread(uv), vu, spread(vv)

    # The part from the first derivatives D of Σ is 2 tr(D_p D_q X), with X = S − I/2.
    both, x = jnp.concatenate([u, v], axis=-1), sample - identity_like(sample) / 2
    weighted = matmul(x, both)
    (uu, uv, vu, vv), (uxu, uxv, vxu, vxv) = products(both, both), products(both, weighted)
    pairs = 2 * (inner(vu, uxv) + inner(vv, uxu) + inner(uu, vxv) + inner(uv, vxu)).sum(axis=0)
    noisy_u, noisy_v = jnp.split(matmul(noise, weighted), [places * each], axis=-1)
    border = 2 * (inner(spread(v), noisy_u) + inner(u, spread(noisy_v))).sum(axis=1)

    # The part from the second derivatives joins only the unknowns of one source.
    pulled_u, pulled_v = jnp.split(both / 2 - weighted, [places * each], axis=-1)
    pulled = (matmul(adjoint(transform), pulled_v).conj() * roots).reshape(-1, places)
    curved = (second + first[..., None] * first[..., None, :]).reshape(-1, places, each * each)
    bent = matvec(jnp.moveaxis(curved, 0, -1), pulled.T).real.reshape(-1, each)
    own = jnp.kron(jnp.eye(places), jnp.ones((each, each))).astype(pairs.dtype)
    pairs += 2 * own * ((uu / 2 - uxu).real.sum(axis=0) + jnp.tile(bent, places))

    noise_slope = inner(noise, misfit).sum(axis=(1, 2))
    corner = 2 * inner(matmul(noise, x), noise).sum(axis=(1, 2)) + noise_slope
    information = 2 * (diagonal(uu) * diagonal(vv) + diagonal(uv * uv)).sum(axis=0)
    return Expansion(
        factor,
        cost_of(problem, parameters, factor),
        jnp.concatenate([2 * inner(spread(v), pulled_u).sum(axis=(0, 1)), noise_slope]),
        jnp.block([[pairs, border.T], [border, jnp.diag(corner)]]),
        jnp.concatenate([information, abs2(noise).sum(axis=(1, 2))]),
    )


def _log_derivatives(scene: Scene, sources: Sources) -> tuple[Array, Array]:
    """Of each source's column of the root of Σ: (bins, sensors, places, unknowns[, unknowns])."""

    def exponents(unknowns: Array) -> Array:
        return jnp.append(unknowns[0] / 2, scene.region.directions(unknowns[1:]))

    def log_column(derivative: Callable[[Array], Array]) -> Array:
        values = jax.vmap(derivative, out_axes=1)(sources.unknowns)
        leads = matmul(scene.positions, values[1:].reshape(3, -1)).reshape(-1, *values.shape[1:])
        return values[0] + 1j * jnp.multiply.outer(2 * jnp.pi / scene.wavelengths, leads)

    return log_column(jax.jacfwd(exponents)), log_column(jax.jacfwd(jax.jacfwd(exponents)))


class Refined(NamedTuple):
    sources: Sources
    expansion: Expansion
    converged: Array


def unrefined(scene: Scene, sources: Sources) -> Refined:
    """Sources that have yet to be evaluated, and so have an infinite cost and no gradient."""
    blank = jax.tree.map(jnp.zeros_like, expand.eval_shape(scene, sources, scene.problem.identity))
    factor = blank.factor._replace(matrix=scene.problem.identity)
    return Refined(
        sources, blank._replace(factor=factor, cost=blank.cost + jnp.inf), jnp.array(False)
    )


def refine(scene: Scene, first: Refined, tol: float | Array, max_steps: float | Array) -> Refined:
    """Take damped steps until one promises less than ``tol`` in log-evidence, or than rounding."""
    unit = epsilon(first.expansion.cost)
    rounding = 4 * unit * scene.problem.measured.size
    tol = jnp.maximum(tol / scene.problem.nats, rounding)
    # Rounded phases add an error that grows with the aperture, and with the signal over the noise.
    phase_error = phase_rounding(scene.positions, scene.wavelengths)

    def attempt(state: Descent) -> Attempt:
        sources, here, _ = state.point
        # The floor holds back an unknown on which the cost hardly depends, as at endfire.
        norms = (here.fisher > 0) * jnp.sqrt(here.fisher + jnp.abs(here.gradient) + tol)
        # More damping follows the cost's valleys better than the Fisher information would.
        step, _, _, damping = newton_step(
            Quadratic(here.gradient, here.hessian, None, norms, None), state.damping
        )
        step = step.clip(-_LONGEST_STEP, _LONGEST_STEP)
        promise = -jnp.sum(step * here.gradient) * (1 + damping)
        is_close = (state.steps > 0) & (promise < tol)

        trial, is_tried = sources.moved(step), ~is_close
        there = lax.cond(is_tried, lambda: expand(scene, trial, here.factor.matrix), lambda: here)
        is_lower = is_tried & (there.cost < here.cost + rounding + 4 * unit * jnp.abs(here.cost))
        snr = jnp.sum(scene.problem.power / scene.noise_with(sources))
        is_hidden = is_tried & ~is_lower & (promise < 8 * phase_error * jnp.sqrt(snr))
        converged = is_close | is_hidden
        point = select(
            converged, Refined(sources, here, converged), Refined(trial, there, converged)
        )
        return Attempt(point, is_lower | converged, is_lower, damping)

    def unfinished(state: Descent) -> Array:
        return ~state.point.converged & (state.steps < max_steps)

    return descend(scene.problem, first, attempt, unfinished).point


@jax.custom_jvp
def follow_minimum(scene: Scene, sources: Sources) -> Sources:
    """``sources``, with the derivative of the minimum that they have reached."""
    return sources


@follow_minimum.defjvp
def _minimum_jvp(primals: tuple, tangents: tuple) -> tuple[Sources, Sources]:
    sources = follow_minimum(*primals)
    here, change = jax.jvp(
        lambda scene: expand(scene, sources, scene.problem.identity), primals[:1], tangents[:1]
    )
    step = -solve_free(here.hessian, change.gradient, here.fisher > 0)
    origin = jax.tree.map(jnp.zeros_like, sources)
    return sources, origin.moved(step)._replace(present=tangents[1].present)
