"""How the noise falls and the threshold rises, in the search for γ with an operator.

    EXPLORE ──▶ LEARN ──▶ SEARCH ──▶ CUT ──▶ POLISH

A fit whose noise is given begins at SEARCH. Each stage moves the noise and the threshold towards
its own targets, by a bounded factor in each step, and ends once it has held them for a while.
"""

from enum import IntEnum, auto
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsbl.estimation.pruning import entry_price, significant_gain
from jaxsbl.linalg import abs2, select
from jaxsbl.model.problem import Problem
from jaxsbl.model.transform import Purpose, fixed_key
from jaxsbl.operators.estimates import Estimates, probes_in_a_step
from jaxsbl.operators.setting import least_noise
from jaxsbl.operators.steps import Traces
from jaxsbl.solvers.base import Solver

# Incoherent atoms find poor minima if the noise falls faster than they explain the data. So its
# factor in a step is this many times the residual's share of it, within these bounds.
_PACE, _FASTEST_FALL, _SLOWEST_FALL = 4, 0.3, 0.87
# Coherent atoms find better minima if they see the fine detail before the support has formed.
_COHERENT_FALL = 0.15
_RISE, _COHERENT_RISE = 2.0, 1.4
# The steps for which a stage holds its targets. With the shortcut it may end sooner, once it has
# settled. Without, CUT first lets γ follow the threshold, and then averages the probes.
_HOLD, _COHERENT_HOLD, _BEFORE_AVERAGING, _AVERAGED = 30, 8, 3, 8
# EXPLORE holds out one sensor in this many, within these counts.
_HELD_OUT, _LEAST_HELD_OUT, _MOST_HELD_OUT = 32, 12, 256
# It takes the noise this far below their error.
_CLEARANCE = 30
# LEARN asks this many nats more of a block than the dense search, which scores whole supports.
_SURCHARGE = 0.5


class Stage(IntEnum):
    EXPLORE = auto()
    """Lower the noise until it is well below the error on sensors that are held out.

    The residual would not do, since atoms that stand in for the noise take it to zero.
    """
    LEARN = auto()
    """Take the noise down from that error to the residual of the significant blocks."""
    SEARCH = auto()
    """Fit every block."""
    CUT = auto()
    """Average the probes, under the threshold of significance if the fit is pruned."""
    POLISH = auto()
    """Converge with the precisions held and no threshold, on the significant blocks if pruned."""


class Job(NamedTuple):
    """What does not change between steps."""

    solver: Solver
    problem: Problem
    learns_noise: bool
    prune: bool


class Plan(NamedTuple):
    """What the next step is to do."""

    stage: Array
    level: Array
    """Of the noise."""
    known_level: Array
    """The noise that was given or learned. In LEARN it is the most that the noise can be."""
    ceiling: Array
    """Of the threshold, which rises until it meets its target."""
    misfit: Array
    """The residual over the noise just before the cut, if that is above 1."""
    held: Array
    """The steps since the stage reached its targets."""

    @property
    def is_averaging(self) -> Array:
        """Whether γ has come to rest, so that earlier probes no longer mislead."""
        return (self.stage == Stage.CUT) & (self.held > _BEFORE_AVERAGING)


def new_stage(stage: ArrayLike, level: Array, known_level: Array) -> Plan:
    """The plan of its first step."""
    one = jnp.ones_like(level)
    return Plan(jnp.int32(stage), level, known_level, one, one, jnp.int32(0))


def held_out(problem: Problem) -> Array:
    """The sensors that EXPLORE does not use."""
    rank = jnp.maximum(problem.rank[0], 1)
    count = jnp.clip(rank / _HELD_OUT, jnp.minimum(_LEAST_HELD_OUT, rank / 4), _MOST_HELD_OUT)
    chosen = jax.random.bernoulli(fixed_key(Purpose.HOLDING_OUT), count / rank, (problem.sensors,))
    return chosen & problem.measured[0]


def target_threshold(job: Job, plan: Plan, estimates: Estimates, traces: Traces) -> Array:
    """The q/s above which a block should enter the support in this stage."""
    problem = job.problem
    price = entry_price(problem, traces.freedom.sum() / problem.size) + _SURCHARGE
    gain = jnp.where(plan.stage == Stage.LEARN, price, significant_gain(problem))
    # The probes' error widens the spread of q/s as having fewer snapshots would, and so does
    # coherence within a block.
    probes = jnp.where(estimates.is_pooled, jnp.inf, _AVERAGED * probes_in_a_step(problem))
    widening = (1 + problem.snapshots / probes) * jnp.maximum(estimates.block_variance, 1)
    needed = gain * widening / (problem.nats * traces.amplitudes)
    # An amplitude gains that much at the ratio T for which T − 1 − log T = needed.
    ratio = 1 + needed + jnp.sqrt(2 * needed)
    for _ in range(2):
        ratio -= (ratio - 1 - jnp.log(ratio) - needed) / (1 - 1 / ratio)
    is_cutting = (plan.stage == Stage.LEARN) | ((plan.stage == Stage.CUT) & job.prune)
    return jnp.where(is_cutting, ratio * plan.misfit, 1)


class Outcome(NamedTuple):
    """Of a step."""

    residual: Array
    """Of the mean, in the units of `Ridge`."""
    freedom: Array
    has_risen: Array
    """Whether the threshold has met its target."""
    is_pooled: Array
    is_settled: Array


def plan_after(job: Job, plan: Plan, outcome: Outcome) -> Plan:
    """The plan of the next step."""
    rank, stage, is_pooled = job.problem.rank[0], plan.stage, outcome.is_pooled
    share = abs2(outcome.residual).sum() / jnp.maximum(rank - outcome.freedom, 0.02 * rank + 0.5)
    target = following = plan.known_level
    if job.learns_noise:
        target, following = _while_learning(job.problem, plan, outcome, share)
    fall = jnp.clip(_PACE * share, _FASTEST_FALL, _SLOWEST_FALL)
    fall = jnp.where(is_pooled & (stage != Stage.LEARN), fall, _COHERENT_FALL)
    level = jnp.maximum(target, fall * plan.level)

    # A target that is estimated moves a little in every step.
    is_there = outcome.has_risen & (target >= jnp.where(stage < Stage.SEARCH, 0.9, 1) * plan.level)
    held = jnp.where(is_there, plan.held + 1, 0)
    hold = jnp.where(stage == Stage.CUT, _BEFORE_AVERAGING + _AVERAGED, _COHERENT_HOLD)
    is_over = jnp.where(is_pooled, (held > _HOLD) | (outcome.is_settled & (held > 1)), held > hold)

    rise = jnp.where(is_pooled, _RISE, _COHERENT_RISE)
    ceiling = jnp.where(outcome.has_risen, jnp.inf, plan.ceiling * rise)
    # A residual above the noise, before anything is cut, is misfit that would pass for blocks.
    misfit = jnp.where(stage == Stage.SEARCH, jnp.maximum(share, 1), 1)
    return select(
        is_over & (stage != Stage.POLISH),
        new_stage(stage + 1, following, following)._replace(misfit=misfit),
        plan._replace(level=level, ceiling=ceiling, held=held),
    )


def _while_learning(
    problem: Problem, plan: Plan, outcome: Outcome, share: Array
) -> tuple[Array, Array]:
    """The target of the noise, and its level in a stage that follows."""
    error = plan.level * _held_out_error(problem, outcome.residual)
    learned = jnp.where(outcome.has_risen, share, 1) * plan.level
    stages = [plan.stage == Stage.EXPLORE, plan.stage == Stage.LEARN]
    learned = jnp.minimum(learned, 2 * plan.known_level)
    # That error is the noise's and the estimate's together, which is about as large again.
    levels = jnp.stack(
        [
            jnp.select(stages, [jnp.minimum(error / _CLEARANCE, plan.level), learned], plan.level),
            jnp.select(stages, [error / 2, learned], plan.level),
        ]
    )
    levels = jnp.where(problem.power[0] > 0, jnp.maximum(levels, least_noise(problem)), plan.level)
    return levels[0], levels[1]


def _held_out_error(problem: Problem, residual: Array) -> Array:
    """The variance of the residual of the sensors that are held out.

    It is taken from a geometric mean, since a few of them may measure what no other does.
    """
    squares = abs2(residual)
    is_counted = held_out(problem) & (squares > 0)
    logs = jnp.log(jnp.where(is_counted, squares, 1)).sum() / jnp.maximum(is_counted.sum(), 1)
    # The mean logarithm of a squared Gaussian is this far below that of its variance.
    bias = np.euler_gamma + (0 if jnp.iscomplexobj(residual) else float(np.log(2)))
    return len(residual) * jnp.exp(logs + bias)
