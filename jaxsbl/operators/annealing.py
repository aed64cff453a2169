"""The search for γ with an operator: diagonal Newton steps, as the noise falls and a threshold rises.

    EXPLORE ──▶ LEARN ──▶ SEARCH ──▶ CUT ──▶ POLISH

A fit whose noise is given begins at SEARCH. Each stage moves the noise and the threshold towards
its own targets, by a bounded factor in each step, and ends once it has held them for a while.

A threshold T above 1 adds T − 1 times the degrees of freedom, Σ γ s, to the cost. A lone atom then
stays only if its squared estimate is T times its variance, and a strong one is hardly shrunk. Unlike
dropping atoms, that needs no knowledge of which of them stand in for each other: those compete.
"""

import json
import os
from enum import IntEnum, auto
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsbl.estimation.pruning import significant_gain
from jaxsbl.linalg import abs2, loop_until_stopped, safe_divide, select
from jaxsbl.model.evidence import optimality
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.model.status import Status, first_fault
from jaxsbl.operators.probes import Probed, key_of, more_probes
from jaxsbl.operators.ridge import Accuracy, Ridge, Solved, data_of, level_of, ridge_of
from jaxsbl.operators.setting import least_noise
from jaxsbl.solvers.base import Solver
from jaxsbl.solvers.driver import Solution

K = dict(
    fall=0.45,
    rise=1.4,
    eta=0.1,
    etap=0.4,
    beta=0.8,
    mtol=0.002,
    ptol=0.015,
    forget=1.0,
    search=20,
    cut=16,
    settled=0.05,
    T0=1.0,
    psteps=100,
    nprobe=4,
    first=0.1,
    betap=0.3,
    floor=0.0,
    fdec=0.7,
    pfl=0.0,
)
K.update(json.loads(os.environ.get("K", "{}")))

# The search starts with the noise at this share of the data's power. In each step the noise falls,
# and the threshold rises, by no more than the other two factors.
_FIRST_SHARE, _FALL, _RISE = K["first"], K["fall"], K["rise"]
# A step takes at least this share of the way to each block's own optimum, so that blocks enter and
# leave, and adds this share of the step before. Coherent blocks would overshoot together, and they
# move along flat valleys.
_LEAST_STEP, _LEAST_INCOHERENT_STEP, _MOMENTUM, _INCOHERENT_MOMENTUM = (
    K["eta"],
    K["etap"],
    K["beta"],
    K["betap"],
)
_MEAN, _PROBE = Accuracy(K["mtol"], steps=200), Accuracy(K["ptol"], steps=K["psteps"])
# The steps for which a stage holds its targets. With the shortcut, CUT has no probes to average,
# so any stage ends once this share of the support's γ moves in a step.
_HOLD, _AVERAGED, _SETTLED = K["search"], K["cut"], K["settled"]
# EXPLORE holds out this share of the sensors, and takes the noise this far below their error.
_HELD_OUT, _CLEARANCE = 1 / 16, 30
# The shortcut fails if the precisions vary by more than the root of this, with a few snapshots.
MOST_SPREAD = 0.1
# What a block must gain while the noise is learned, beyond the cost of naming it.
_PRICE = 2.5
# An earlier γ is stale if it leaves a residual with this many times the noise's power.
_STALE = 1.5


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
    """Average the probes, with the threshold of significance if the fit is pruned."""
    POLISH = auto()
    """Converge with the precisions held and no threshold, on the significant blocks if pruned."""


class Job(NamedTuple):
    """What does not change between steps."""

    solver: Solver
    problem: Problem
    learns_noise: bool
    prune: bool


class Estimates(NamedTuple):
    """Running averages of the probes."""

    precisions: Array
    probes: Array
    """How many the precisions average."""
    is_pooled: Array
    """Whether the shortcut has held so far."""
    spread: Array
    block_variance: Array


class Plan(NamedTuple):
    stage: Array
    held: Array
    """The steps since the stage reached its targets."""
    level: Array
    """Of the noise."""
    threshold: Array
    final_level: Array
    misfit: Array
    """The residual over the noise before the cut, if that is above 1."""


class State(NamedTuple):
    solution: Solution
    plan: Plan
    estimates: Estimates
    weights: Array
    """The posterior mean, in the units of the problem."""
    velocity: Array
    """The last change in the root of γ."""


class _Blocks(NamedTuple):
    """Sums over the atoms of each block, in the units of `Ridge`."""

    s: Array
    q: Array
    slope: Array
    """The derivative of the block's degrees of freedom in its γ."""
    fisher: Array
    freedom: Array
    """The degrees of freedom, γ s."""
    alone: Array
    """q/s as it would be without the block."""
    amplitudes: Array
    """How many independent ones it is worth."""


def anneal(job: Job, given: Parameters, has_init: bool) -> State:
    """Run the stages. ``given`` has the noise, or with ``has_init`` maybe that of an earlier fit."""
    first = _first_state(job, given)
    if has_init:
        first = _resumed(job, first, given)
    is_running = lambda state: state.solution.status < 0  # noqa: E731
    return loop_until_stopped(job.problem.stop, is_running, partial(advance, job), first)


def _first_state(job: Job, given: Parameters) -> State:
    problem, level = job.problem, level_of(given)
    ridge, power = ridge_of(problem, given), problem.power[0]
    uniform = safe_divide(power, ridge.norms.sum()) * (_per_block(problem, ridge.norms) > 0)
    start = jnp.maximum(
        _FIRST_SHARE * safe_divide(power, problem.rank[0]), 0 if job.learns_noise else level
    )
    start = jnp.where(start > 0, start, level)
    zero, one, zeros = jnp.zeros_like(level), jnp.ones_like(level), jnp.zeros_like(uniform)
    stage = jnp.int32(Stage.EXPLORE if job.learns_noise else Stage.SEARCH)
    solution = Solution(
        given._replace(gamma=uniform), zero, one, zeros, zeros, jnp.int32(0), jnp.int32(-1)
    )
    return State(
        solution,
        Plan(stage, jnp.int32(0), start, one * K["T0"], level, one),
        Estimates(ridge.norms, zero, jnp.array(True), zero, zero),
        jnp.zeros((problem.data.shape[2], len(ridge.norms)), problem.data.dtype),
        zeros,
    )


def _resumed(job: Job, fresh: State, given: Parameters) -> State:
    """The state that skips the search, if the given γ and noise still explain the data."""
    problem, level = job.problem, level_of(given)
    solved = ridge_of(problem, given).solve(data_of(problem, given), _MEAN)
    atoms = problem.size * jnp.count_nonzero(given.gamma)
    left = abs2(solved.residual).sum() + abs2(solved.shrunk).sum()
    ratio = left / jnp.maximum(problem.rank[0], 1)
    # With less noise than before, the earlier fit may lack blocks that now stand clear of it.
    is_current = (
        (atoms > 0)
        & (2 * atoms < problem.rank[0])
        & (ratio < _STALE)
        & (ratio > job.learns_noise / _STALE)
    )
    stage = jnp.int32(Stage.LEARN if job.learns_noise else Stage.CUT)
    plan = fresh.plan._replace(stage=stage, level=level)
    solution = fresh.solution._replace(parameters=given)
    return select(is_current, fresh._replace(solution=solution, plan=plan), fresh)


def advance(job: Job, state: State) -> State:
    """Find the mean and the precisions at γ, step in γ, and plan the next step."""
    problem, (solution, plan, estimates, weights, velocity) = job.problem, state
    noise = plan.level.reshape(solution.parameters.noise.shape)
    parameters, deviation = solution.parameters._replace(noise=noise), jnp.sqrt(plan.level)
    ridge, is_polishing = ridge_of(problem, parameters), plan.stage == Stage.POLISH
    if job.learns_noise:
        rows = ~_held_out(problem) | (plan.stage != Stage.EXPLORE)
        ridge = ridge._replace(rows=rows.astype(deviation.dtype))
    closeness = jnp.where(is_polishing, jnp.clip(solution.optimality, 1e-3, 1), 1)
    accuracy = _MEAN._replace(absolute=_MEAN.absolute * closeness)
    solved = ridge.solve(data_of(problem, parameters), accuracy, start=weights / deviation)
    estimates = _probe_again(job, state, ridge)
    blocks = _evaluate(problem, ridge, solved, estimates.precisions)

    gamma = parameters.gamma / plan.level
    q = blocks.q * jnp.where(is_polishing & job.prune, gamma > 0, True)
    blocks, gap = blocks._replace(q=q), optimality(gamma, blocks.s, q)
    threshold = _threshold(job, plan, estimates, blocks)
    moved, change = _step(blocks, gamma, threshold, velocity / deviation, estimates.is_pooled)
    moved_free = moved
    is_floored = (plan.stage == Stage.SEARCH) & ~estimates.is_pooled & (plan.held < _HOLD - 6)
    moved = jnp.maximum(
        moved,
        is_floored
        * K["floor"]
        * K["fdec"] ** solution.steps
        * problem.power[0]
        / ridge.norms.sum()
        / plan.level,
    )
    moved = jnp.maximum(
        moved, is_floored * safe_divide(K["pfl"] * K["fdec"] ** plan.held, blocks.s)
    )
    leverage = jnp.maximum(blocks.freedom, moved * blocks.s / jnp.maximum(1, moved * blocks.s))
    motion = jnp.sum(leverage * safe_divide(jnp.abs(moved - gamma), jnp.maximum(moved, gamma)))
    is_settled = motion < _SETTLED * jnp.maximum(leverage.sum(), 1)
    following = _plan(job, plan, estimates, blocks, solved, is_settled, threshold)
    if job.prune:
        is_weak = (blocks.alone < threshold) & (blocks.freedom < blocks.amplitudes / 2)
        moved *= ~(is_weak & (following.stage == Stage.POLISH) & ~is_polishing)

    status = first_fault(
        (is_polishing & (gap <= job.solver.tol), Status.CONVERGED),
        (jnp.isnan(gap), Status.STALLED),
        (solution.steps >= job.solver.max_steps, Status.MAX_STEPS),
        (True, -1),
    )
    weights = ridge.deviations * solved.shrunk
    stepped = parameters._replace(gamma=moved * plan.level)
    if parameters.prior is not None:
        learned = learn_correlation(problem, ridge, weights, estimates.precisions)
        stepped = stepped._replace(prior=jnp.where(is_polishing, parameters.prior, learned))
    solution = Solution(
        select(status < 0, stepped, parameters),
        cost=abs2(solved.residual).sum() + abs2(solved.shrunk).sum(),
        optimality=gap,
        s=blocks.s / plan.level,
        q=q / plan.level,
        steps=solution.steps + (status < 0),
        status=status,
    )
    velocity = change * deviation * (following.stage == plan.stage) * (moved > 0)
    return State(solution, following, estimates, weights * deviation, velocity)


def _per_block(problem: Problem, values: Array) -> Array:
    return values.reshape(-1, problem.size).sum(axis=1)


def _held_out(problem: Problem) -> Array:
    return jax.random.bernoulli(key_of(2**30), _HELD_OUT, (problem.sensors,)) & problem.measured[0]


def most_spread(problem: Problem) -> Array:
    """Many snapshots make a small excess of q/s significant, and so need s more exactly."""
    return MOST_SPREAD / jnp.maximum(problem.snapshots / 4, 1)


def _probe_again(job: Job, state: State, ridge: Ridge) -> Estimates:
    """Add this step's probes to the averages."""
    problem, plan, before = job.problem, state.plan, state.estimates
    # Each step has probes of its own, so that their errors average out between steps.
    many = max(K["nprobe"], problem.data.shape[2] // 2) // (
        2 if jnp.iscomplexobj(problem.data) else 1
    )
    is_probed = plan.stage != Stage.POLISH

    def holds(probed: Probed) -> Array:
        return before.is_pooled & (probed.outliers == 0) & (spread(probed) < most_spread(problem))

    def spread(probed: Probed) -> Array:
        return 0.75 * before.spread + 0.25 * probed.spread

    def is_unfinished(probed: Probed, count: Array) -> Array:
        return is_probed & ((count == 0) | ((count < many) & ~((count == 1) & holds(probed))))

    probed, count = more_probes(ridge, state.solution.steps * many, _PROBE, is_unfinished)
    count = count.astype(before.probes.dtype)
    is_pooled = (count == 1) & holds(probed)
    # While γ moves, old probes soon mislead. Once the threshold is held they all count.
    is_averaging = (plan.stage == Stage.CUT) & (plan.held > 2)
    kept = jnp.where(is_averaging, before.probes, jnp.minimum(before.probes, K["forget"] * many))
    kept *= ~before.is_pooled
    weight = kept / (1 + ridge.deviations**2 * before.precisions)
    probed = probed._replace(
        scores=probed.scores + weight * before.precisions, misses=probed.misses + weight
    )
    after = Estimates(
        probed.precisions(ridge, is_pooled) * (ridge.norms > 0),
        kept + count,
        is_pooled,
        spread(probed),
        0.75 * before.block_variance + 0.25 * probed.block_variance / count,
    )
    return select(is_probed, after, before)


def _evaluate(problem: Problem, ridge: Ridge, solved: Solved, precisions: Array) -> _Blocks:
    total = partial(_per_block, problem)
    # The score of each atom if it were left out is not sensitive to the error of the solution.
    alone = abs2(solved.scores + precisions * ridge.deviations * solved.shrunk).sum(axis=0)
    left = 1 / (1 + ridge.deviations**2 * precisions)
    s, whole = precisions * left, total(precisions)
    return _Blocks(
        s=total(s),
        q=total(alone * left * left),
        slope=total(s * left),
        fisher=total(s * s),
        freedom=total(s * ridge.deviations**2),
        alone=safe_divide(total(alone), whole),
        amplitudes=jnp.ones(())
        if problem.size == 1
        else jnp.maximum(safe_divide(whole**2, total(precisions**2)), 1),
    )


def _threshold(job: Job, plan: Plan, estimates: Estimates, blocks: _Blocks) -> Array:
    """The threshold of each block in this step."""
    return jnp.minimum(plan.threshold, _target_threshold(job, plan, estimates, blocks))


def _target_threshold(job: Job, plan: Plan, estimates: Estimates, blocks: _Blocks) -> Array:
    problem = job.problem
    used = jnp.maximum(blocks.freedom.sum() / problem.size, 1)
    gain = jnp.where(
        plan.stage == Stage.LEARN,
        _PRICE + jnp.log(jnp.maximum(problem.choices / used, 1)),
        significant_gain(problem),
    )
    # The probes' error widens the spread of q/s, as having fewer snapshots would.
    probes = jnp.where(estimates.is_pooled, jnp.inf, _AVERAGED * max(4, problem.data.shape[2] // 2))
    nats = problem.nats / (1 + problem.snapshots / probes)
    needed = gain / (nats * blocks.amplitudes) * jnp.maximum(estimates.block_variance, 1)
    # The q/s at which an amplitude gains that much solves T − 1 − log T = needed.
    ratio = 1 + needed + jnp.sqrt(2 * needed)
    for _ in range(2):
        ratio -= (ratio - 1 - jnp.log(ratio) - needed) / (1 - 1 / ratio)
    is_cutting = (plan.stage == Stage.LEARN) | ((plan.stage == Stage.CUT) & job.prune)
    return jnp.where(
        is_cutting, ratio * plan.misfit, jnp.where(plan.stage <= Stage.SEARCH, K["T0"], 1)
    )


def _step(
    blocks: _Blocks, gamma: Array, threshold: Array, velocity: Array, is_pooled: Array
) -> tuple[Array, Array]:
    """The next γ, and the change in its root."""
    pull = blocks.s + (threshold - 1) * blocks.slope
    # The first rate is MacKay's, which is safe but never changes the support. The second is a share
    # of Fisher's scoring, which is exact for a lone atom.
    share = jnp.where(is_pooled, _LEAST_INCOHERENT_STEP, _LEAST_STEP)
    rate = jnp.maximum(safe_divide(gamma, pull), safe_divide(share, blocks.fisher))
    root = jnp.sqrt(gamma)
    change = jnp.sqrt(jnp.maximum(gamma + rate * (blocks.q - pull), 0) * (blocks.q > 0)) - root
    change += (
        jnp.where(is_pooled, _INCOHERENT_MOMENTUM, _MOMENTUM) * velocity * (velocity * change > 0)
    )
    moved = jnp.maximum(root + change, 0)
    return moved * moved, moved - root


def _plan(
    job: Job,
    plan: Plan,
    estimates: Estimates,
    blocks: _Blocks,
    solved: Solved,
    is_settled: Array,
    threshold: Array,
) -> Plan:
    """The plan of the next step."""
    problem, stage = job.problem, plan.stage
    room = problem.rank[0] - blocks.freedom.sum()
    residual = abs2(solved.residual).sum() / jnp.maximum(room, 0.02 * problem.rank[0])
    highest = _target_threshold(job, plan, estimates, blocks).max()
    has_risen, target = plan.threshold >= highest, plan.final_level
    if job.learns_noise:
        error = plan.level * _held_out_error(problem, solved.residual)
        learned = jnp.where(has_risen, plan.level * residual, plan.level)
        target = jnp.select(
            [stage == Stage.EXPLORE, stage == Stage.LEARN],
            [jnp.minimum(error / _CLEARANCE, plan.level), learned],
            target,
        )
        target = jnp.where(
            problem.power[0] > 0, jnp.maximum(target, least_noise(problem)), plan.level
        )
    level = jnp.maximum(target, _FALL * plan.level)
    is_there = has_risen & (level > jnp.where(stage <= Stage.LEARN, 0.9, 0.9999) * plan.level)
    held = jnp.where(is_there, plan.held + 1, 0)
    is_over = held > jnp.where(stage == Stage.CUT, _AVERAGED + 2, _HOLD)
    is_over |= estimates.is_pooled & is_settled & (held > 1)
    is_over &= stage != Stage.POLISH

    going_on = plan._replace(
        held=held, level=level, threshold=jnp.minimum(plan.threshold * _RISE, 2 * highest)
    )
    if job.learns_noise:
        level = jnp.where(stage == Stage.EXPLORE, jnp.maximum(error / 2, level), level)
    # A residual above the given noise, before anything is cut, is misfit that would pass for blocks.
    misfit = jnp.where(stage == Stage.SEARCH, jnp.maximum(residual, 1), 1)
    following = Plan(stage + 1, jnp.int32(0), level, jnp.ones_like(level) * K["T0"], level, misfit)
    return select(is_over, following, going_on)


def _held_out_error(problem: Problem, residual: Array) -> Array:
    """The variance of the residual of the sensors that are held out.

    It is taken from a geometric mean, since a few of them may measure what no other does.
    """
    squares = abs2(residual)
    is_counted = _held_out(problem) & (squares > 0)
    bias = np.euler_gamma + (0 if jnp.iscomplexobj(residual) else np.log(2))
    logs = jnp.sum(jnp.log(jnp.where(is_counted, squares, 1))) / jnp.maximum(is_counted.sum(), 1)
    return len(residual) * jnp.exp(logs + bias)


def learn_correlation(problem: Problem, ridge: Ridge, weights: Array, precisions: Array) -> Array:
    """The prior's unknowns, by Burg's estimate of ρ from the posterior moments of the blocks."""
    prior: Any = problem.prior
    size, variances = problem.size, ridge.deviations**2
    left = 1 / (1 + variances * precisions)
    # A weak block's posterior is mostly its prior, and would only hold ρ where it is.
    trust = problem.per_atom((1 - left).reshape(-1, size).max(axis=1)) ** 2
    scaled = ridge.amplitudes(weights * safe_divide(jnp.sqrt(trust), ridge.deviations)).reshape(
        len(weights), -1, size
    )
    assert ridge.root is not None
    unsure = (trust * left).reshape(-1, size)
    squares = abs2(scaled).sum(axis=0) + unsure @ abs2(ridge.root).T
    lagged = jnp.sum(scaled[..., 1:] * scaled[..., :-1].conj(), axis=0)
    lagged += unsure.astype(lagged.dtype) @ (ridge.root[1:] * ridge.root[:-1].conj()).T
    layout = problem.dictionary.layout
    is_pair = True if layout is None else jnp.arange(1, size) < layout.sizes[:, None]
    total = jnp.sum(squares[:, 1:] + squares[:, :-1], where=is_pair) / 2
    rho = safe_divide(jnp.sum(lagged, where=is_pair), total)
    if jnp.iscomplexobj(rho):
        pairs = jnp.sum(trust) * problem.snapshots
        rho = jnp.where(rho.imag**2 * pairs > 8 * (1 - abs2(rho)), rho, rho.real)
    return prior.unknowns_at(rho).astype(variances.dtype)
