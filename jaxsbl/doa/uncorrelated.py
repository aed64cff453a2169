"""Uncorrelated sources, each with its own power in every bin, by maximum likelihood.

This model joins bins that are each too weak to show a source, and it can place more sources than
there are sensors. Its noise is white, plus a diffuse field if the scene allows for one.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsbl.doa.channels import without_faulty_sensors
from jaxsbl.doa.counting import Prospect, choose_sources
from jaxsbl.doa.descent import Refined, coordinate_step
from jaxsbl.doa.found import Sources
from jaxsbl.doa.manifold import Scene
from jaxsbl.doa.significance import price
from jaxsbl.estimation.implicit import solve_part
from jaxsbl.linalg import (
    abs2,
    adjoint,
    column_sums,
    diagonal,
    epsilon,
    equilibrated,
    gram,
    inner,
    invert_positive,
    matmul,
    matvec,
    safe_divide,
    safe_sqrt,
    sequential_on_cpu,
    solve_general,
)
from jaxsbl.linalg.stacks import solve_positive
from jaxsbl.model.evidence import cost_of
from jaxsbl.model.factors import differentiable_factor
from jaxsbl.model.parts import pytree
from jaxsbl.model.problem import Parameters

# No power falls below the first share of itself in one step, or below the second of the noise.
_LEAST_FACTOR, _LEAST_POWER = 0.05, 1e-6
# An error in the model gives a false source up to this share of the misfit that is beyond chance.
_SHARE_OF_MISFIT = 0.13
# A scene is a room if its dispersion is above the first number, and a diffuse field has the second
# share of its power.
_ROOM = 2, 0.1
# In a room, a source with less than this share of the power of the noise is taken for an echo.
_ECHO = 0.15
# In a room, the weak eigenvalues of S hold more of the echoes and of the array's errors than of the
# sources' directions. So the last refinement adds this share of white noise to the data.
_LOADING = 0.15
# Until the last refinement, a model only has to be good enough to judge a source by. So a step is
# not taken if it promises less than this share of the gain that makes a source significant.
_SLACK = 0.02


class Model(NamedTuple):
    """A fixed number of places for sources."""

    coordinates: Array
    powers: Array
    """For each bin: of each place, then of the white noise, and then of any diffuse field."""
    present: Array
    near: Array
    """The whitener of a nearby model, which saves work in factoring Σ."""
    loading: Array
    """The white noise that is added to the data, as a share of its power."""
    slack: Array
    """The share of a significant gain that a refinement may leave untaken."""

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
    misfit: Array
    """About the log-likelihood that a model which equalled S would gain."""
    strengths: Array
    """About the rise in cost from emptying each place, for one snapshot."""
    whitener: Array
    """Of Σ."""


def derivatives(
    sources: Array, partners: Array, slopes: Array, terms: list, error: Array
) -> tuple[Array, Array]:
    """The gradient tr(D E) and the information tr(D D') of one snapshot, in each bin.

    All is whitened by Σ, and E = I − S. The change D of Σ is one of the ``terms`` for a power of
    the noise. For an unknown of a source it is u vᴴ + v uᴴ, where u is half its atom or a slope of
    that. Its partner v is its column of A P: for uncorrelated sources of power 1, its own atom.
    """
    places = sources.shape[-1]
    u = jnp.concatenate([sources / 2, slopes], axis=-1)
    count = u.shape[-1]
    # The unknowns of one source share its partner, so products with that are taken once.
    owners = np.r_[:places, np.arange(places).repeat(count // places - 1)]
    products = gram(adjoint(jnp.concatenate([u, partners], axis=-1)))
    uu, uv = products[:, :count, :count], products[:, :count, count + owners]
    vv = products[:, count + owners[:, None], count + owners]
    pairs = 2 * (inner(uu, vv) + inner(uv, adjoint(uv)))

    matrices = jnp.stack([*terms, error], axis=1)
    moved = matmul(matrices.reshape(len(u), -1, u.shape[1]), partners)[..., owners]
    with_sources = 2 * inner(moved.reshape(*matrices.shape[:3], -1), u[:, None]).sum(axis=2)
    with_terms = inner(matrices[:, :, None], matrices[:, None, :-1]).sum(axis=(3, 4))
    traces = jnp.block([[pairs, with_sources[:, :-1].mT], [with_sources, with_terms]])
    order = np.r_[:places, u.shape[-1] : traces.shape[-1], places : u.shape[-1]]
    return traces[:, -1, order], traces[:, order][:, :, order]


class _Reduced(NamedTuple):
    """A quadratic model in the coordinates alone, with the powers at their best for each."""

    gradient: Array
    hessian: Array
    following: Array
    """How the powers' factors change with the coordinates; and last, without them."""

    def factors(self, change: Array) -> Array:
        return matvec(self.following, jnp.append(change, 1))


def _reduced(
    gradient: Array, hessian: Array, diagonal_term: Array, solve: Callable = solve_positive
) -> _Reduced:
    """Eliminate each bin's powers, after adding a term to their diagonal."""
    count = diagonal_term.shape[1]
    local = hessian[:, :count, :count] + diagonal_term[..., None] * jnp.eye(count, dtype=bool)
    local, scale = equilibrated(local)
    right = jnp.concatenate([hessian[:, :count, count:], gradient[:, :count, None]], axis=-1)
    following = -scale * solve(local, scale * right)
    carried = matmul(hessian[:, count:, :count], following).sum(axis=0)
    return _Reduced(
        gradient[:, count:].sum(axis=0) + carried[:, -1],
        hessian[:, count:, count:].sum(axis=0) + carried[:, :-1],
        following,
    )


def _solve_smoothly(matrix: Array, right: Array) -> Array:
    """`solve_positive`, with a derivative."""
    return matmul(invert_positive(matrix), right)


@pytree
class Likelihood:
    """The `counting.Method` for the covariances of a scene."""

    scene: Scene

    def empty(self, places: int) -> Model:
        problem, terms = self.scene.problem, 1 + (self.scene.diffuse is not None)
        level = jnp.maximum(safe_divide(problem.power, problem.rank), self.scene.least_noise)
        powers = level[:, None] * jnp.ones(places + terms, level.dtype) / terms
        coordinates = jnp.zeros((places, self.scene.region.axes), level.dtype)
        absent, zero = jnp.zeros(places, bool), jnp.zeros((), level.dtype)
        return Model(coordinates, powers, absent, problem.identity, zero, zero + _SLACK)

    def noise(self, model: Model) -> Array:
        """The variance of the white noise in each bin."""
        return (
            self.scene.least_noise + self.scene.learns_noise * model.powers[:, len(model.present)]
        )

    def _total_noise(self, model: Model) -> Array:
        return self.noise(model) + model.powers[:, len(model.present) + 1 :].sum(axis=1)

    def _loads(self, model: Model) -> Array:
        """The variance that the loading adds in each bin."""
        return model.loading * safe_divide(self.scene.problem.power, self.scene.problem.rank)

    @partial(jax.jit, inline=True)
    def evaluate(self, model: Model) -> Evaluation:
        scene, problem, places = self.scene, self.scene.problem, len(model.present)
        amplitudes = safe_sqrt(model.powers[:, :places] * model.present)
        waves = scene.manifold.with_slopes(model.coordinates) * amplitudes[:, None, :, None]
        atoms, slopes = waves[..., 0], waves[..., 1:].reshape(*waves.shape[:2], -1)
        measured = problem.identity * problem.measured[..., None]
        if scene.diffuse is not None:
            field = scene.diffuse * jnp.sqrt(model.powers[:, -1:, None])
            atoms = jnp.concatenate([atoms, field], axis=-1)
            loads = safe_sqrt(self._loads(model))[:, None, None] * measured
            problem = replace(problem, data=jnp.concatenate([problem.data, loads], axis=-1))
        problem = replace(problem, dictionary=replace(problem.dictionary, matrix=atoms))
        ones = jnp.ones(atoms.shape[-1], amplitudes.dtype)
        parameters = Parameters(ones, self.noise(model) + self._loads(model), None)
        factor = differentiable_factor(problem, parameters, model.near)
        cost = cost_of(problem, parameters, factor)

        both = replace(problem.dictionary, matrix=jnp.concatenate([atoms, slopes], axis=-1))
        columns = both.mapped(factor.matrix).columns()
        sources, field, slopes = jnp.split(columns, [places, atoms.shape[-1]], axis=-1)
        learned = scene.learns_noise * model.powers[:, places, None] * problem.measured
        terms = [gram(factor.matrix * safe_sqrt(learned)[:, None])]
        terms += [] if scene.diffuse is None else [gram(field)]
        error = measured - gram(factor.whiten(problem.data))
        gradient, information = derivatives(sources, sources, slopes, terms, error)

        leverages = jnp.minimum(column_sums(abs2(sources)), 1 - epsilon(cost))
        ratios = leverages / (1 - leverages)
        cancelled = jnp.sqrt(jnp.sum(problem.power / parameters.noise))
        rounding = 4 * epsilon(cost) * (jnp.abs(cost) + problem.measured.size + 2 * cancelled)
        return Evaluation(
            cost=problem.snapshots * cost,
            rounding=problem.snapshots * rounding,
            gradient=problem.snapshots * gradient,
            information=problem.snapshots * information,
            misfit=problem.snapshots * abs2(error).sum() / 2,
            strengths=(ratios - jnp.log1p(ratios)).sum(axis=0),
            whitener=factor.matrix,
        )

    def step(self, model: Model, here: Evaluation, damping: Array) -> tuple[Model, Array]:
        """Fisher's scoring."""
        count = model.powers.shape[1]
        slopes = here.gradient[:, :count]
        # Adding the slope of a falling power makes its step end near zero, and not beyond.
        extra = jnp.maximum(slopes, 0) + damping * diagonal(here.information)[:, :count]
        reduced = _reduced(here.gradient, here.information, extra)
        region, coordinates = self.scene.region, model.coordinates
        change = coordinate_step(region, coordinates, reduced.gradient, reduced.hessian, damping)
        factors = jnp.maximum(1 + reduced.factors(change) / (1 + damping), _LEAST_FACTOR)
        powers = jnp.maximum(model.powers * factors, _LEAST_POWER * self.noise(model)[:, None])
        promise = -jnp.sum(slopes * (powers / model.powers - 1))
        promise -= jnp.sum(change * here.gradient[:, count:])
        near = jnp.where(here.cost < jnp.inf, here.whitener, model.near)
        coordinates += change.reshape(coordinates.shape)
        negligible = model.slack * self._gain_by_chance(model, here)
        promise = jnp.where(jnp.abs(promise) < negligible, 0, jnp.abs(promise))
        return model._replace(coordinates=coordinates, powers=powers, near=near), promise

    def settled(self, refined: Refined) -> Refined:
        return refined

    def is_lost(self, refined: Refined) -> bool:
        return False

    def must_shrink(self, refined: Refined) -> bool:
        # More sources than were expected are echoes, which are best modelled though not reported.
        return False

    def to_polish(self, refined: Refined) -> Model:
        loading = _LOADING * self._is_room(refined).astype(refined.model.loading.dtype)
        return refined.model._replace(loading=loading, slack=jnp.zeros_like(loading))

    def _mean(self, values: Array) -> Array:
        """Over the bins that were measured, which are along the last axis."""
        is_measured = self.scene.problem.power > 0
        return safe_divide(jnp.sum(is_measured * values, axis=-1), is_measured.sum())

    def _is_room(self, refined: Refined) -> Array:
        """Whether a diffuse field is strong, and explains the reverberation only roughly."""
        problem, (least_dispersion, least_share) = self.scene.problem, _ROOM
        diffuse = self._total_noise(refined.model) - self.noise(refined.model)
        share = self._mean(safe_divide(diffuse * problem.rank, problem.power))
        dispersion = self.dispersion(refined.model, refined.evaluation)
        return (dispersion > least_dispersion) & (share > least_share)

    def _freedom(self, model: Model) -> Array:
        """The misfit that chance gives."""
        problem, terms = self.scene.problem, model.powers.shape[1] - len(model.present)
        left = jnp.maximum(problem.rank**2 - model.size - terms, 0).sum()
        return jnp.maximum(left - model.size * self.scene.region.dimensions, 1) / 2

    def dispersion(self, model: Model, here: Evaluation) -> Array:
        """The number of snapshots over the number that the misfit shows them to be worth."""
        return jnp.maximum(here.misfit / self._freedom(model), 1)

    def _gain_by_chance(self, model: Model, here: Evaluation) -> Array:
        """The gain that noise alone seldom gives to the last source of a model."""
        scene, problem = self.scene, self.scene.problem
        is_expected = model.size == scene.expected
        each = price(scene.region, 1.0, is_expected) / problem.snapshots / problem.bins
        least = price(scene.region, 1 + each + jnp.sqrt(2 * each), is_expected)
        # In each further bin noise gives a source half of a squared normal, half of the time. That
        # has a mean of 1/4 and a variance of 5/16.
        others = jnp.maximum(jnp.count_nonzero(problem.power) - 1, 0)
        chance = least + others / 4 + jnp.sqrt(2 * least * others * 5 / 16)
        return chance * self.dispersion(model, here)

    @partial(jax.jit, inline=True)
    def is_significant(self, smaller: Refined, larger: Refined) -> Array:
        """Whether each added source gains more than chance, blur and misfit could give it."""
        scene, model, problem = self.scene, larger.model, self.scene.problem
        blurred = scene.blur * problem.power / self._total_noise(model)
        needed = self._gain_by_chance(model, larger.evaluation)
        needed += problem.snapshots * jnp.sum(blurred - jnp.log1p(blurred))

        is_doubted = model.size > scene.expected
        excess = jnp.maximum(larger.evaluation.misfit - self._freedom(model), 0)
        needed += is_doubted * _SHARE_OF_MISFIT * excess
        powers = self._mean(model.powers.T)[: len(model.present)]
        is_weak = jnp.any(model.present & (powers < _ECHO * self._mean(self._total_noise(model))))
        is_echo = is_doubted & is_weak & (model.size > 1) & self._is_room(larger)
        gain = smaller.evaluation.cost - larger.evaluation.cost
        return (gain > needed * jnp.maximum(model.size - smaller.model.size, 1)) & ~is_echo

    def prospect(self, refined: Refined) -> Prospect:
        model, freedom = refined.model, self._freedom(refined.model)
        may_hide = refined.evaluation.misfit > freedom + 2 * jnp.sqrt(freedom)
        has_room = (model.size < len(model.present)) & (
            freedom > 1 + self.scene.region.dimensions / 2
        )
        return Prospect(has_room, may_hide, may_hide & (self.scene.diffuse is None))

    def with_another(self, refined: Refined, attempt: Array) -> Model:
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
        power = self._mean(model.powers.T)[: len(model.present)] * model.present
        slopes = here.gradient[:, : model.powers.shape[1]]
        information = _reduced(
            here.gradient, here.information, jnp.maximum(slopes, 0), _solve_smoothly
        ).hessian
        return Sources(
            coordinates=model.coordinates,
            present=model.present,
            covariance=jnp.diag(power).astype(problem.data.dtype),
            information=information / self.dispersion(model, here),
            noise=self._total_noise(model),
            set_aside=jnp.zeros(problem.sensors, bool),
            converged=converged,
            is_crowded=jnp.array(False),
        )


def uncorrelated_sources(scene: Scene, places: int, is_wanted: Array) -> Sources:
    """The significant sources, of which there are at most ``places``; none unless it is wanted."""

    def search(scene: Scene, is_wanted: Array) -> Refined:
        method = Likelihood(scene)
        return choose_sources(method, method.empty(places), is_wanted)

    scene, is_faulty = without_faulty_sensors(scene)
    return _follow(scene, sequential_on_cpu(search)(scene, is_wanted))._replace(set_aside=is_faulty)


@jax.custom_jvp
def _follow(scene: Scene, refined: Refined) -> Sources:
    """The sources, with the derivative of the maximum that they have reached."""
    return Likelihood(scene).sources(refined)


@_follow.defjvp
def _follow_jvp(primals: tuple, tangents: tuple) -> tuple[Sources, Sources]:
    refined = primals[1]
    model, (bins, count) = refined.model, refined.model.powers.shape

    def moved(logs: Array, change: Array) -> Model:
        coordinates = model.coordinates + change.reshape(model.coordinates.shape)
        return model._replace(coordinates=coordinates, powers=model.powers * jnp.exp(logs))

    def gradient_at(shift: Array) -> Array:
        # Bins share only the coordinates, so moving a power in all at once gives each its Hessian.
        method = Likelihood(lax.stop_gradient(primals[0]))
        return method.evaluate(moved(shift[:count], shift[count:])).gradient

    zeros = jnp.zeros_like(refined.evaluation.gradient[0])
    hessian = jax.jacfwd(gradient_at)(zeros)

    def solve(_: Callable, right: tuple[Array, Array]) -> tuple[Array, Array]:
        joined = jnp.concatenate([right[0], jnp.tile(right[1] / bins, (bins, 1))], axis=1)
        reduced = _reduced(-joined, hessian, jnp.zeros_like(right[0]), solve_general)
        change = solve_part(reduced.hessian, True, -reduced.gradient)
        return reduced.factors(change), change

    def sources_of(scene: Scene) -> Sources:
        def gradient(shifts: tuple[Array, Array]) -> tuple[Array, Array]:
            each = Likelihood(scene).evaluate(moved(*shifts)).gradient
            return each[:, :count], each[:, count:].sum(axis=0)

        origin = jnp.zeros_like(model.powers), zeros[count:]
        tangent_solve = partial(lax.custom_linear_solve, solve=solve, symmetric=True)
        here = moved(*lax.custom_root(gradient, origin, lambda _, start: start, tangent_solve))
        method = Likelihood(scene)
        return method.sources(Refined(here, method.evaluate(here), refined.converged))

    return jax.jvp(sources_of, primals[:1], tangents[:1])
