"""Uncorrelated sources, each with its own power in every bin, by maximum likelihood.

This model joins bins that are each too weak to show a source, and it can place more sources than
there are sensors. Its noise is white, plus a diffuse field if the scene allows for one.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsbl.doa.counting import Prospect, choose_sources
from jaxsbl.doa.descent import Refined, coordinate_step
from jaxsbl.doa.found import Sources
from jaxsbl.doa.manifold import Scene
from jaxsbl.doa.significance import price
from jaxsbl.linalg import (
    abs2,
    adjoint,
    column_sums,
    diagonal,
    epsilon,
    gram,
    identity_like,
    inner,
    matmul,
    matvec,
    safe_divide,
    safe_sqrt,
    sequential_on_cpu,
    solve_positive,
)
from jaxsbl.model.evidence import cost_of
from jaxsbl.model.factors import differentiable_factor
from jaxsbl.model.parts import pytree
from jaxsbl.model.problem import Parameters

# No power falls below the first share of itself in one step, or below the second of the noise.
_LEAST_FACTOR, _LEAST_POWER = 0.05, 1e-6
_SHARE = 0.1


class Model(NamedTuple):
    """A fixed number of places for sources."""

    coordinates: Array
    powers: Array
    """For each bin: of each place, then of the white noise, and then of any diffuse field."""
    present: Array
    near: Array
    """The whitener of a nearby model, which saves work in factoring Σ."""

    @property
    def size(self) -> Array:
        return jnp.count_nonzero(self.present)


class Evaluation(NamedTuple):
    """The unknowns of a bin are a factor on each of its powers, and then the coordinates."""

    cost: Array
    """Minus the log-likelihood."""
    rounding: Array
    gradient: Array
    """Of shape (bins, unknowns)."""
    information: Array
    """Fisher's, of shape (bins, unknowns, unknowns)."""
    whitener: Array
    """Of Σ."""
    misfit: Array
    """About the log-likelihood that a model which equalled S would gain."""
    strengths: Array
    """About the rise in cost from emptying each place."""


class _Reduced(NamedTuple):
    """A quadratic model in the coordinates alone, with the powers at their best for each."""

    gradient: Array
    hessian: Array
    following: Array
    """How the powers' factors change with the coordinates; and last, without them."""

    def factors(self, change: Array) -> Array:
        return matvec(self.following, jnp.append(change, 1))


def _reduced(gradient: Array, hessian: Array, diagonal_term: Array) -> _Reduced:
    """Eliminate each bin's powers, after adding a term to their diagonal."""
    count = diagonal_term.shape[1]
    local = hessian[:, :count, :count] + diagonal_term[..., None] * jnp.eye(count, dtype=bool)
    scale = safe_divide(1, safe_sqrt(diagonal(local)))[..., None]
    ridge = jnp.where(scale > 0, 32 * epsilon(scale), 1) * identity_like(local)
    right = jnp.concatenate([hessian[:, :count, count:], gradient[:, :count, None]], axis=-1)
    following = -scale * solve_positive(local * scale * scale.mT + ridge, scale * right)
    carried = matmul(hessian[:, count:, :count], following).sum(axis=0)
    return _Reduced(
        gradient[:, count:].sum(axis=0) + carried[:, -1],
        hessian[:, count:, count:].sum(axis=0) + carried[:, :-1],
        following,
    )


@pytree
class Likelihood:
    """The `counting.Method` for the covariances of a scene."""

    scene: Scene

    def empty(self, places: int) -> Model:
        problem, terms = self.scene.problem, 1 + (self.scene.diffuse is not None)
        level = jnp.maximum(safe_divide(problem.power, problem.rank), self.scene.least_noise)
        powers = level[:, None] * jnp.ones(places + terms, level.dtype) / terms
        coordinates = jnp.zeros((places, self.scene.region.axes), level.dtype)
        return Model(coordinates, powers, jnp.zeros(places, bool), problem.identity)

    def noise(self, model: Model) -> Array:
        """The variance of the white noise in each bin."""
        return self.scene.least_noise + self.scene.learns_noise * model.powers[:, len(model.present)]

    @partial(jax.jit, inline=True)
    def evaluate(self, model: Model) -> Evaluation:
        """Each unknown of a source changes the whitened Σ by u vᴴ + v uᴴ, where v is its atom."""
        scene, (places, axes) = self.scene, model.coordinates.shape
        amplitudes = safe_sqrt(model.powers[:, :places] * model.present)
        waves = scene.manifold.with_slopes(model.coordinates) * amplitudes[:, None, :, None]
        atoms, slopes = waves[..., 0], waves[..., 1:].reshape(*waves.shape[:2], -1)
        if scene.diffuse is not None:
            field = scene.diffuse * jnp.sqrt(model.powers[:, -1:, None])
            atoms = jnp.concatenate([atoms, field], axis=-1)
        problem = replace(scene.problem, dictionary=replace(scene.problem.dictionary, matrix=atoms))
        parameters = Parameters(jnp.ones(atoms.shape[-1], amplitudes.dtype), self.noise(model), None)
        factor = differentiable_factor(problem, parameters, model.near)
        cost = problem.snapshots * cost_of(problem, parameters, factor)

        both = replace(problem.dictionary, matrix=jnp.concatenate([atoms, slopes], axis=-1))
        columns = both.mapped(factor.matrix).columns()
        own, field, slopes = jnp.split(columns, [places, atoms.shape[-1]], axis=-1)
        u = jnp.concatenate([own / 2, slopes], axis=-1)
        v = jnp.concatenate([own, jnp.repeat(own, axes, axis=-1)], axis=-1)
        learned = scene.learns_noise * model.powers[:, places, None] * problem.measured
        terms = [gram(factor.matrix * safe_sqrt(learned)[:, None])]
        terms += [] if scene.diffuse is None else [gram(field)]
        measured = problem.identity * problem.measured[..., None]
        error = measured - gram(factor.whiten(problem.data))

        # The traces of the error and of each term of the noise against every change of Σ.
        matrices = jnp.stack([error, *terms], axis=1)
        with_sources = 2 * inner(matmul(matrices, v[:, None]), u[:, None]).sum(axis=2)
        with_terms = inner(matrices[:, :, None], matrices[:, None, 1:]).sum(axis=(3, 4))
        products = gram(adjoint(jnp.concatenate([u, v], axis=-1)))
        (uu, uv), (vu, vv) = (jnp.split(half, 2, axis=-1) for half in jnp.split(products, 2, 1))
        pairs = 2 * (inner(uu, vv) + inner(uv, vu))
        information = jnp.block([[pairs, with_sources[:, 1:].mT], [with_sources[:, 1:], with_terms[:, 1:]]])
        gradient = jnp.concatenate([with_sources[:, 0], with_terms[:, 0]], axis=-1)
        order = np.r_[:places, u.shape[-1] : gradient.shape[1], places : u.shape[-1]]

        leverages = jnp.minimum(column_sums(abs2(own)), 1 - epsilon(cost))
        ratios = leverages / (1 - leverages)
        snr = jnp.sqrt(jnp.sum(problem.power / self.noise(model)))
        return Evaluation(
            cost=cost,
            rounding=epsilon(cost) * (4 * jnp.abs(cost) + problem.snapshots * (4 * error.size / error.shape[-1] + 8 * snr)),
            gradient=problem.snapshots * gradient[:, order],
            information=problem.snapshots * information[:, order][:, :, order],
            whitener=factor.matrix,
            misfit=problem.snapshots * abs2(error).sum() / 2,
            strengths=(ratios - jnp.log1p(ratios)).sum(axis=0),
        )

    def step(self, model: Model, here: Evaluation, damping: Array) -> tuple[Model, Array]:
        """Fisher's scoring."""
        count = model.powers.shape[1]
        slopes = here.gradient[:, :count]
        # Adding the slope of a falling power makes its step end near zero, and not beyond.
        extra = jnp.maximum(slopes, 0) + damping * diagonal(here.information)[:, :count]
        reduced = _reduced(here.gradient, here.information, extra * 1)
        region, coordinates = self.scene.region, model.coordinates
        change = coordinate_step(region, coordinates, reduced.gradient, reduced.hessian, damping)
        factors = jnp.maximum(1 + reduced.factors(change) / (1 + damping), _LEAST_FACTOR)
        powers = jnp.maximum(model.powers * factors, _LEAST_POWER * self.noise(model)[:, None])
        promise = -jnp.sum(slopes * (powers / model.powers - 1))
        promise -= jnp.sum(change * here.gradient[:, count:])
        near = jnp.where(here.cost < jnp.inf, here.whitener, model.near)
        moved = Model(coordinates + change.reshape(coordinates.shape), powers, model.present, near)
        return moved, jnp.abs(promise)

    def settled(self, refined: Refined) -> Refined:
        return refined

    def _freedom(self, model: Model) -> Array:
        """The misfit that chance gives."""
        problem, terms = self.scene.problem, model.powers.shape[1] - len(model.present)
        left = jnp.maximum(problem.rank**2 - model.size - terms, 0).sum()
        return jnp.maximum(left - model.size * self.scene.region.dimensions, 1) / 2

    def dispersion(self, refined: Refined) -> Array:
        """The number of snapshots over the number that the misfit shows them to be worth."""
        return jnp.maximum(refined.evaluation.misfit / self._freedom(refined.model), 1)

    def is_significant(self, smaller: Refined, larger: Refined) -> Array:
        scene, model, problem = self.scene, larger.model, self.scene.problem
        gain = smaller.evaluation.cost - larger.evaluation.cost
        is_expected = model.size == scene.expected
        each = price(scene.region, 1.0, is_expected) / problem.snapshots / problem.bins
        least = price(scene.region, 1 + each + jnp.sqrt(2 * each), is_expected)
        # In each further bin, noise gives a source half of a squared normal, half of the time.
        others = jnp.maximum(jnp.count_nonzero(problem.power) - 1, 0)
        chance = least + others / 4 + jnp.sqrt(0.625 * others * least)
        freedom = self._freedom(model)
        excess = jnp.maximum(larger.evaluation.misfit - freedom, 0)
        blurred = scene.blur * problem.power / self.noise(model)
        needed = chance * self.dispersion(larger) + problem.snapshots * jnp.sum(blurred - jnp.log1p(blurred))
        needed += _SHARE * excess * ~(model.size <= scene.expected)
        if DEBUG:
            jax.debug.print("{} -> {} gain/misfit {:.3f} gain/chance {:.1f} disp {:.1f} needed {:.2f}", smaller.model.size, model.size, gain / larger.evaluation.misfit, gain / chance, self.dispersion(larger), gain / needed)
        return gain > needed * jnp.maximum(model.size - smaller.model.size, 1)

    def prospect(self, refined: Refined) -> Prospect:
        model, freedom = refined.model, self._freedom(refined.model)
        may_hide = refined.evaluation.misfit > freedom + 2 * jnp.sqrt(freedom)
        has_room = (model.size < len(model.present)) & (freedom > 1 + self.scene.region.dimensions / 2)
        return Prospect(has_room, may_hide, may_hide & (self.scene.problem.bins == 1))

    def with_another(self, refined: Refined) -> Model:
        """With one more source, at the grid point that gains most over all bins."""
        (model, here, _), problem = refined, self.scene.problem
        atoms = problem.dictionary.mapped(here.whitener).columns()
        data = matmul(here.whitener, problem.data)
        s, q = column_sums(abs2(atoms)), column_sums(abs2(matmul(adjoint(data), atoms)))
        excess = jnp.maximum(safe_divide(q, s) - 1, 1e-3)
        point, place = (excess - jnp.log1p(excess)).sum(axis=0).argmax(), model.present.argmin()
        power = jnp.where(s[:, point] > 0, safe_divide(excess, s)[:, point], 1)
        return model._replace(
            coordinates=model.coordinates.at[place].set(self.scene.region.grid()[point]),
            powers=model.powers.at[:, place].set(power),
            present=model.present.at[place].set(True),
        )

    def without_weakest(self, refined: Refined) -> Model:
        model = refined.model
        weakest = jnp.where(model.present, refined.evaluation.strengths, jnp.inf).argmin()
        return model._replace(present=model.present.at[weakest].set(False))

    def sources(self, refined: Refined) -> Sources:
        (model, here, converged), problem = refined, self.scene.problem
        places, is_measured = len(model.present), problem.power > 0
        slopes = here.gradient[:, : model.powers.shape[1]]
        information = _reduced(here.gradient, here.information, jnp.maximum(slopes, 0)).hessian
        power = safe_divide(jnp.sum(is_measured[:, None] * model.powers, axis=0), is_measured.sum())
        return Sources(
            coordinates=model.coordinates,
            present=model.present,
            covariance=jnp.diag(power[:places] * model.present).astype(problem.data.dtype),
            information=information / self.dispersion(refined),
            noise=self.noise(model) + model.powers[:, places + 1 :].sum(axis=1),
            set_aside=jnp.zeros(problem.sensors, bool),
            converged=converged,
            is_crowded=jnp.array(False),
        )


def uncorrelated_sources(scene: Scene, places: int) -> Sources:
    """The significant sources, of which there are at most ``places``."""

    def search(scene: Scene) -> Refined:
        method = Likelihood(scene)
        return choose_sources(method, method.empty(places))

    return _follow(scene, sequential_on_cpu(search)(scene))


@jax.custom_jvp
def _follow(scene: Scene, refined: Refined) -> Sources:
    """The sources, with the derivative of the maximum that they have reached."""
    return Likelihood(scene).sources(refined)


@_follow.defjvp
def _follow_jvp(primals: tuple, tangents: tuple) -> tuple[Sources, Sources]:
    raise NotImplementedError
import os
import numpy as np
DEBUG = os.environ.get("DEBUG")
_SHARE = float(os.environ.get("SHARE", _SHARE))
