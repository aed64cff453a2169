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

from jaxsbl.estimation.noise import E, strengths
from jaxsbl.estimation.pruning import Examined
from jaxsbl.linalg import safe_divide, select
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.solvers.driver import Progress, Solution
from jaxsbl.solvers.start import Schedule

# Blocks are dropped at this optimality, or after so many steps.
_SETTLED, _STEPS_PER_DROP = E("SET", 0.1), E("RS", 4)
_DRIFT = E("DRIFT", 0.4)
# At least this share of the support may be dropped at once.
_DROPPED = E("DROP", 0.2)
# A dense start assumes this many times less noise than the estimate before it. It is repeated if
# its own estimate is not then this many times the assumption, because too much noise hides blocks.
_DESCENT, _CLEARANCE, _MAX_PASSES = E("DESC", 30), E("CLR", 5), 6
# What a block with a variance of its own must earn, in log-evidence, beyond the cost of naming it.
_PRICE = E("PRICE", 1.5)


class _Model(NamedTuple):
    """A support that has been scored."""

    parameters: Parameters
    cost: Array
    price: Array
    dispersion: Array


class Search(NamedTuple):
    best: _Model
    assumed: Array
    """The levels at which this pass started."""
    passes: Array
    """How many dense starts there have been."""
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
        return (has_stepped & (drift < _DRIFT)) | (self.steps >= _STEPS_PER_DROP)


class Step(NamedTuple):
    search: Search
    parameters: Parameters
    """To evaluate next, or the best if the search is over."""
    restarts: Array
    is_over: Array


def begin(parameters: Parameters) -> Search:
    one, zero = jnp.ones((), parameters.gamma.dtype), jnp.int32(0)
    nothing = _Model(parameters, one * jnp.inf, one, one)
    return Search(nothing, jnp.zeros_like(parameters.noise), zero, zero, jnp.array(False), one)


def schedule(is_thinning: ArrayLike) -> Schedule:
    """No block is added during a pass, so its start must go on until weak sources show."""
    return select(
        is_thinning, Schedule(int(E("DS", 10)), E("DD", 0.45), keeps_more=True), Schedule()
    )


def step(
    problem: Problem, search: Search, progress: Progress, examined: Examined, restarts: Array
) -> Step:
    """Score a solution, and choose the next point. ``examined`` is used if `Search.is_ready`."""
    solution, parameters = progress.solution, progress.solution.parameters
    is_ready, nats = search.is_ready(progress), problem.nats / search.dispersion
    model = _Model(
        parameters, solution.cost, _price(problem, solution, nats), examined.misfit.dispersion
    )
    margin = nats * (search.best.cost - model.cost) + search.best.price
    best = select(is_ready & (margin > model.price), model, search.best)
    improved = search.improved | (is_ready & (margin > model.price + 1))

    gains = examined.gains.gains / search.dispersion
    ranked, held = jnp.sort(gains), jnp.count_nonzero(gains < jnp.inf)
    naming = 1 + jnp.log(problem.choices / jnp.maximum(jnp.count_nonzero(parameters.gamma), 1))
    usual = jnp.minimum(
        ranked[(_DROPPED * held).astype(int)],
        jnp.maximum(E("HI", 3) * naming, E("HW", 4) * ranked[0]),
    )
    limit = jnp.maximum(
        usual, jnp.clip(ranked[(E("DROP2", 0.5) * held).astype(int)], 0, E("NM", 0.7) * naming)
    )
    dropped = is_ready & examined.gains.droppable(limit * search.dispersion)
    gamma = parameters.gamma * safe_divide(solution.q, solution.s)
    gamma = gamma.at[examined.blocks].multiply(~dropped)
    moved = Parameters(gamma, progress.levels, parameters.prior)
    steps = jnp.where(is_ready, 0, search.steps + 1)
    going = Step(
        search._replace(best=best, steps=steps, improved=improved),
        moved,
        jnp.array(False),
        jnp.array(False),
    )

    # A pass ends once the evidence is below the best score: dropping blocks cannot raise the
    # evidence, and a price is never negative.
    collapsed = restarts
    has_ended = collapsed | (is_ready & ~(dropped.any() & (margin > 0)))
    best = select(collapsed, search.best._replace(parameters=parameters), best)
    is_discounted = best.dispersion > 2 * search.dispersion
    is_hidden = improved & jnp.any(best.parameters.noise < _CLEARANCE * search.assumed)
    can_descend = jnp.any(search.assumed > problem.least_levels)
    again = (collapsed | is_discounted | (is_hidden & can_descend)) & (search.passes < _MAX_PASSES)
    assumed = jnp.maximum(best.parameters.noise / _DESCENT, problem.least_levels)
    dispersion = jnp.maximum(best.dispersion, search.dispersion)
    following = Search(best, assumed, search.passes + 1, jnp.int32(0), jnp.array(False), dispersion)
    start = best.parameters._replace(noise=jnp.where(again, assumed, best.parameters.noise))
    return select(has_ended, Step(following, start, again, ~again), going)


def _price(problem: Problem, solution: Solution, nats: Array) -> Array:
    """What a support must earn in log-evidence: about log C(blocks, its size), and more for its γ.

    A γ for each block fits some noise. So they are charged what the evidence would lose if all had
    one strength, unless they differ so much that a price for each is less.
    """
    used = solution.parameters.gamma > 0
    count = used.sum(dtype=nats.dtype)
    counts = jnp.stack([count, problem.choices - count])
    powers = 1 + strengths(problem, solution)
    relative = powers / jnp.maximum(safe_divide(jnp.sum(used * powers), count), 1)
    unequal = -nats * problem.bins * problem.size * jnp.sum(used * jnp.log(relative))
    return jnp.minimum(1 + unequal, _PRICE * count) - xlogy(counts, counts / problem.choices).sum()
