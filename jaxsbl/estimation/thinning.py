"""The search for the significant blocks when the noise is unknown.

A *pass* starts from a support that is too large, and so leaves too little noise. It drops the
weakest blocks a few at a time, and scores each support by its log-evidence less a price. Between
drops it takes steps of MacKay's rule in γ and the noise, which cost far less than Newton's.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import xlogy
from jax.typing import ArrayLike

from jaxsbl.estimation.pruning import PRICE, Examined, directions_left, strengths
from jaxsbl.linalg import safe_divide, select
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.solvers.driver import Progress, Solution
from jaxsbl.solvers.start import Schedule

# A support is scored after one step, or at once at this optimality, provided that the next step
# would change the logarithm of the noise by less than the drift; and after the most steps anyway.
_SETTLED, _DRIFT, _MOST_STEPS = 0.1, 0.4, 4
# A dense start assumes this many times less noise than the estimate before it. It is repeated if
# its own estimate is not then this many times the assumption, because too much noise hides blocks.
_DESCENT, _CLEARANCE, _MAX_PASSES = 30, 5, 8
# No block is added during a pass, so its start must go on until weak sources show.
_THOROUGH = Schedule(steps=10, decay=0.45, keeps_more=True)


class _Model(NamedTuple):
    """A support that has been scored."""

    parameters: Parameters
    cost: Array
    price: Array
    dispersion: Array


class Search(NamedTuple):
    best: _Model
    assumed: Array
    """The levels of this pass's dense start, or 0 if it had none."""
    passes: Array
    """How many have ended."""
    steps: Array
    """Since the last drop."""
    improved: Array
    """Whether this pass has clearly raised the best score."""
    dispersion: Array
    """By which this pass discounts the snapshots: see `Misfit`."""

    @property
    def is_new(self) -> Array:
        return self.best.cost == jnp.inf

    def is_ready(self, progress: Progress) -> Array:
        """Whether a support has settled enough to be scored, and to lose blocks."""
        solution = progress.solution
        drift = jnp.abs(jnp.log(progress.levels / solution.parameters.noise)).mean()
        has_stepped = (solution.optimality < _SETTLED) | (self.steps > 0)
        return (has_stepped & (drift < _DRIFT)) | (self.steps >= _MOST_STEPS)


class Step(NamedTuple):
    search: Search
    parameters: Parameters
    """To evaluate next, or the best if the search is over."""
    restarts: ArrayLike = False
    is_over: ArrayLike = False


def begin(parameters: Parameters) -> Search:
    """A search that has scored nothing."""
    one, zero = jnp.ones((), parameters.gamma.dtype), jnp.int32(0)
    nothing = _Model(parameters, one * jnp.inf, one, one)
    return Search(nothing, jnp.zeros_like(parameters.noise), zero, zero, jnp.array(False), one)


def schedule(is_thinning: ArrayLike) -> Schedule:
    """Of a dense start."""
    return select(is_thinning, _THOROUGH, Schedule())


def is_beaten(problem: Problem, search: Search, solution: Solution) -> Array:
    """Whether a fit of every block outscores the best support, which then lacked some of them."""
    nats = problem.nats / search.dispersion
    lead = _margin(search, solution, nats) - _price(problem, solution, nats)
    return (lead > 1) & ~search.is_new & (search.passes < _MAX_PASSES)


def _margin(search: Search, solution: Solution, nats: Array) -> Array:
    """A solution's log-evidence, less the best score."""
    return nats * (search.best.cost - solution.cost) + search.best.price


def step(
    problem: Problem, search: Search, progress: Progress, examined: Examined, abandons: Array
) -> Step:
    """Score a solution, and choose the next point; if it ``abandons`` this pass, a dense start.

    ``examined`` is used only then, or if `Search.is_ready`.
    """
    solution, parameters = progress.solution, progress.solution.parameters
    is_scored, nats = search.is_ready(progress) | abandons, problem.nats / search.dispersion
    price, margin = _price(problem, solution, nats), _margin(search, solution, nats)
    model = _Model(parameters, solution.cost, price, _dispersion(problem, solution, examined))
    best = select(is_scored & (margin > price), model, search.best)
    improved = search.improved | (is_scored & (margin > price + 1))

    limit = _limit(problem, examined.gains.gains / search.dispersion, parameters)
    dropped = is_scored & examined.gains.droppable(search.dispersion * limit)
    gamma = parameters.gamma * safe_divide(solution.q, solution.s)
    gamma = gamma.at[examined.blocks].multiply(~dropped)
    moved = Parameters(gamma, progress.levels, parameters.prior)
    steps = jnp.where(is_scored, 0, search.steps + 1)
    going_on = Step(search._replace(best=best, steps=steps, improved=improved), moved)
    # A pass ends once the evidence is below the best score: dropping blocks cannot raise the
    # evidence, and a price is never negative.
    has_ended = abandons | (is_scored & ~(dropped.any() & (margin > 0)))
    return select(has_ended, _after_pass(problem, going_on.search, abandons), going_on)


def _dispersion(problem: Problem, solution: Solution, examined: Examined) -> Array:
    """That of the misfit, allowing for the correlation that a large support has itself removed."""
    left = directions_left(problem, solution) / jnp.maximum(problem.rank.sum(), 1)
    # With very few snapshots, what a large support leaves is too little to judge by.
    dispersion = jnp.where(problem.snapshots > 8, examined.misfit.dispersion, 1)
    raised = dispersion / jnp.maximum(left, dispersion / problem.snapshots)
    return jnp.where(dispersion > 1, raised, 1)


def _limit(problem: Problem, gains: Array, parameters: Parameters) -> Array:
    """The gain up to which blocks are dropped at once.

    That is up to half of them if they gain well under their price. Otherwise it is a fifth, since
    an overfitted support inflates every gain, but none that is far stronger than the weakest.
    """
    ranked, count = jnp.sort(gains), jnp.count_nonzero(gains < jnp.inf)
    price = 1 + jnp.log(problem.choices / jnp.maximum(jnp.count_nonzero(parameters.gamma), 1))
    fifth = jnp.minimum(ranked[count // 5], jnp.maximum(3 * price, 4 * ranked[0]))
    # The limit is one of the gains, which rounding must not leave above it.
    return 1.001 * jnp.maximum(fifth, jnp.clip(ranked[count // 2], 0, 0.7 * price))


def _after_pass(problem: Problem, search: Search, abandoned: Array) -> Step:
    """Another dense start if the last may have missed blocks, and otherwise the best support."""
    best = search.best.parameters
    was_too_high = search.improved & jnp.any(best.noise < _CLEARANCE * search.assumed)
    can_descend = jnp.any(search.assumed > problem.least_levels)
    was_overconfident = search.best.dispersion > 1.5 * search.dispersion
    again = abandoned | was_overconfident | (was_too_high & can_descend)
    again &= search.passes < _MAX_PASSES
    assumed = jnp.maximum(best.noise / _DESCENT, problem.least_levels)
    following = Search(
        search.best,
        assumed=again * assumed,
        passes=search.passes + 1,
        steps=jnp.int32(0),
        improved=jnp.array(False),
        dispersion=jnp.maximum(search.best.dispersion, search.dispersion),
    )
    start = best._replace(noise=jnp.where(again, assumed, best.noise))
    return Step(following, start, restarts=again, is_over=~again)


def _price(problem: Problem, solution: Solution, nats: Array) -> Array:
    """What a support must earn in log-evidence: about log C(blocks, its size), and more for its γ.

    A γ for each block fits some noise. So they are charged what the evidence would lose if all had
    one strength, unless they differ so much that a price for each is less.
    """
    used = solution.parameters.gamma > 0
    count = used.sum(dtype=nats.dtype)
    counts = jnp.stack([count, problem.choices - count])
    powers = 1 + strengths(problem, solution)
    amplitudes = used * problem.amplitudes
    relative = powers / jnp.maximum(
        safe_divide(jnp.sum(amplitudes * powers), amplitudes.sum(dtype=nats.dtype)), 1
    )
    information = nats * amplitudes
    unequal = -jnp.sum(information * jnp.log(relative))
    # The price grows slowly with the snapshots, which determine a block's γ more closely.
    each = jnp.sum(used * (PRICE + jnp.log(jnp.maximum(information, 1)) / 3))
    return jnp.minimum(1 + unequal, each) - xlogy(counts, counts / problem.choices).sum()
