"""The search for γ with an operator: `steps` from `probes`, under a `schedule`."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsbl.linalg import loop_until_stopped, safe_divide, select
from jaxsbl.model.evidence import optimality
from jaxsbl.model.problem import Parameters
from jaxsbl.model.status import Status, first_fault
from jaxsbl.operators.estimates import Estimates, no_estimates, with_new_probes
from jaxsbl.operators.ridge import Accuracy, data_of, level_of, ridge_of
from jaxsbl.operators.schedule import (
    Job,
    Outcome,
    Plan,
    Stage,
    held_out,
    new_stage,
    plan_after,
    target_threshold,
)
from jaxsbl.operators.steps import motion, step_correlation, step_gamma, traces_of
from jaxsbl.solvers.driver import Solution

_RUNNING = -1
# The search starts with the noise at this share of the data's power.
_FIRST_SHARE = 0.2
# The first steps are MacKay's alone, until the probes have had time to show any coherence.
_CAUTIOUS_STEPS = 4
# A stage has settled once γ moves by less than this share in a step.
_SETTLED = 0.05
# An earlier fit is stale if it misjudges the data's power by this factor.
_STALE = 1.5
_MOST_ITERATIONS = 150
# No precision is known better than this. Without pruning, the largest q/s among thousands of weak
# blocks would take hundreds of steps to come closer to 1, and the answer would be no truer.
_PRECISION_ERROR = 0.05


class _Manner(NamedTuple):
    """How a step is taken."""

    mean_error: ArrayLike
    probe_error: float
    """Each is an `Accuracy.absolute`."""
    least_share: float
    """See `step_gamma`."""
    momentum: float


_INCOHERENT = _Manner(mean_error=0.03, probe_error=0.08, least_share=0.4, momentum=0.3)
# Coherent atoms move along flat valleys, which conjugate gradients are the last to resolve.
_COHERENT = _Manner(mean_error=0.002, probe_error=0.015, least_share=0.1, momentum=0.8)
_CAUTIOUS = _COHERENT._replace(least_share=0.0, momentum=0.0)


class State(NamedTuple):
    solution: Solution
    """Its cost is only tr(Σ⁻¹ S)."""
    plan: Plan
    estimates: Estimates
    weights: Array
    """The posterior mean, in the units of the problem."""
    velocity: Array
    """The last change in the root of γ."""


def anneal(job: Job, given: Parameters, resumes: bool) -> State:
    """Run the stages. If it ``resumes``, ``given`` has the γ and the noise of an earlier fit."""
    first = _first_state(job, given)
    first = _resumed(job, first, given) if resumes else first
    return loop_until_stopped(
        job.problem.stop, lambda x: x.solution.status == _RUNNING, partial(_advance, job), first
    )


def _first_state(job: Job, given: Parameters) -> State:
    problem, level = job.problem, level_of(given)
    ridge, power = ridge_of(problem, given), problem.power[0]
    uniform = safe_divide(power, ridge.norms.sum()) * (ridge.per_block(ridge.norms) > 0)
    first = _FIRST_SHARE * safe_divide(power, problem.rank[0])
    if job.learns_noise:
        plan = new_stage(Stage.EXPLORE, jnp.where(first > 0, first, level), level)
    else:
        plan = new_stage(Stage.SEARCH, jnp.maximum(first, level), level)
    one, zeros = jnp.ones_like(level), jnp.zeros_like(uniform)
    steps, status = jnp.int32(0), jnp.int32(_RUNNING)
    solution = Solution(given._replace(gamma=uniform), one, one, zeros, zeros, steps, status)
    weights = jnp.zeros((problem.data.shape[2], len(ridge.norms)), problem.data.dtype)
    return State(solution, plan, no_estimates(ridge), weights, zeros)


def _resumed(job: Job, fresh: State, given: Parameters) -> State:
    """The state that skips the search, if the given γ and noise still explain the data."""
    problem, level, rank = job.problem, level_of(given), job.problem.rank[0]
    accuracy = Accuracy(_INCOHERENT.mean_error, steps=_MOST_ITERATIONS)
    fitted = ridge_of(problem, given).solve(data_of(problem, given), accuracy).quadratic
    atoms = problem.size * jnp.count_nonzero(given.gamma)
    is_current = (atoms > 0) & (2 * atoms < rank) & (fitted < _STALE * rank)
    if job.learns_noise:
        # With less noise than before, the earlier fit may lack blocks that now stand clear of it.
        is_current &= _STALE * fitted > rank
    plan = new_stage(Stage.LEARN if job.learns_noise else Stage.CUT, level, level)
    solution = fresh.solution._replace(parameters=given)
    return select(is_current, fresh._replace(solution=solution, plan=plan), fresh)


def _manner(job: Job, state: State) -> _Manner:
    manner = select(state.estimates.is_pooled, _INCOHERENT, _COHERENT)
    # The significant blocks converge in a few steps, which momentum would only disturb.
    polishing = manner._replace(
        mean_error=_COHERENT.mean_error * jnp.clip(state.solution.optimality, 1e-3, 1),
        momentum=0.0 if job.prune else _COHERENT.momentum,
    )
    manner = select(state.solution.steps < _CAUTIOUS_STEPS, _CAUTIOUS, manner)
    return select(state.plan.stage == Stage.POLISH, polishing, manner)


def _advance(job: Job, state: State) -> State:
    """Find the mean and the precisions at γ, step in γ, and plan the next step."""
    problem, plan, steps = job.problem, state.plan, state.solution.steps
    manner, is_polishing = _manner(job, state), plan.stage == Stage.POLISH
    parameters, deviation = state.solution.parameters, jnp.sqrt(plan.level)
    parameters = parameters._replace(noise=plan.level.reshape(parameters.noise.shape))
    ridge = ridge_of(problem, parameters)
    if job.learns_noise:
        ridge = ridge._replace(is_used=~held_out(problem) | (plan.stage != Stage.EXPLORE))

    accuracy = Accuracy(manner.mean_error, steps=_MOST_ITERATIONS)
    mean = ridge.solve(data_of(problem, parameters), accuracy, start=state.weights / deviation)
    accuracy = accuracy._replace(absolute=manner.probe_error)
    estimates = with_new_probes(
        problem, ridge, state.estimates, accuracy, steps, ~is_polishing, plan.is_averaging
    )
    precisions = estimates.relative * ridge.norms
    traces, gamma = traces_of(ridge, mean, precisions), parameters.gamma / plan.level
    if job.prune:
        traces = traces._replace(q=traces.q * (~is_polishing | (gamma > 0)))

    target = target_threshold(job, plan, estimates, traces)
    threshold = jnp.minimum(target, plan.ceiling)
    # Coherent atoms that entered boldly would all leave again together, the more so the more there
    # are of them, and the higher the threshold.
    restraint = threshold * jnp.maximum(manner.least_share * estimates.crowding, 1)
    least_share = manner.least_share / jnp.where(estimates.is_pooled, 1, restraint)
    momentum = manner.momentum * state.velocity / deviation
    moved = step_gamma(traces, gamma, threshold, least_share, momentum)
    outcome = Outcome(
        mean.residual,
        traces.freedom.sum(),
        has_risen=plan.ceiling >= target.max(),
        is_pooled=estimates.is_pooled,
        is_settled=motion(traces, gamma, moved) < _SETTLED,
    )
    following = plan_after(job, plan, outcome)
    if job.prune:
        # These blocks are on their way out, and POLISH would let them grow again.
        is_leaving = (traces.alone < threshold) & (2 * traces.freedom < traces.amplitudes)
        moved *= ~(is_leaving & (plan.stage == Stage.CUT) & (following.stage == Stage.POLISH))
    stepped = parameters._replace(gamma=moved * plan.level)
    if parameters.prior is not None:
        learned = step_correlation(problem, ridge, mean.shrunk, precisions)
        # Too much noise, or a threshold, hides all but the smoothest part of each block, and ρ
        # would go to 1 and stay there.
        is_clear = (plan.held > 0) & (target.max() == 1)
        stepped = stepped._replace(prior=jnp.where(is_clear, learned, parameters.prior))

    gap = optimality(gamma, traces.s, traces.q)
    tol = job.solver.tol if job.prune else jnp.maximum(job.solver.tol, _PRECISION_ERROR)
    status = first_fault(
        (is_polishing & (gap <= tol), Status.CONVERGED),
        (jnp.isnan(gap), Status.STALLED),
        (steps >= job.solver.max_steps, Status.MAX_STEPS),
        (True, _RUNNING),
    )
    solution = Solution(
        select(status == _RUNNING, stepped, parameters),
        cost=mean.quadratic,
        optimality=gap,
        s=traces.s / plan.level,
        q=traces.q / plan.level,
        steps=steps + (status == _RUNNING),
        status=status,
    )
    velocity = (jnp.sqrt(moved) - jnp.sqrt(gamma)) * (following.stage == plan.stage)
    weights = ridge.deviations * mean.shrunk
    return State(solution, following, estimates, weights * deviation, velocity * deviation)
