"""The phases of a fit: estimating the noise, fitting at that noise, and pruning.

They are rounds of one loop, each with one call of `minimize`, so that a solver is compiled once:

    FIRST ──▶ THIN ──▶ POLISH ──▶ FINAL ──▶ PRUNE
      └── if its noise can be trusted ────────┘

A fit whose noise is given begins at FINAL.
"""

from dataclasses import replace
from enum import IntEnum, auto
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsbl.estimation import noise, thinning
from jaxsbl.estimation.pruning import Examined, examine, without_insignificant
from jaxsbl.linalg import loop_until_stopped, select
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.solvers.base import Solver
from jaxsbl.solvers.driver import OUTGROWN, Progress, Solution, Task, begin, minimize
from jaxsbl.solvers.start import Schedule, dense_start, sketch_of

_POLISHING_STEPS = 200


class Phase(IntEnum):
    FIRST = auto()
    """Fit every block, at the noise that eigenvalues propose or else learning it too."""
    THIN = auto()
    """Evaluate a support for `thinning`, which searches for the significant blocks."""
    POLISH = auto()
    """Maximise the evidence of those blocks, in γ and the noise."""
    FINAL = auto()
    """Fit every block, with the noise held."""
    PRUNE = auto()
    """Refit, after dropping blocks that are not significant."""
    DONE = auto()


class _Plan(NamedTuple):
    """What the next round is to do."""

    phase: ArrayLike
    parameters: Parameters
    restarts: ArrayLike = False


class _Job(NamedTuple):
    """What does not change between rounds."""

    solver: Solver
    problem: Problem
    sketch: Problem | None
    final: _Plan
    """Of FINAL, but for an estimated noise."""
    proposal: noise.Proposal | None
    prune: bool


class _State(NamedTuple):
    plan: _Plan
    progress: Progress
    """Of the last round."""
    steps: Array
    status: Array
    """The steps and the status of the fit before it was pruned."""
    search: thinning.Search | None = None
    estimate: Solution | None = None


class Solved(NamedTuple):
    solution: Solution
    estimate: Solution | None = None
    """The solution that gave the noise, if that was estimated."""
    kept_proposal: ArrayLike = False
    """Whether the noise is rather that of the eigenvalues."""


def solve(
    solver: Solver,
    problem: Problem,
    given: Parameters,
    has_init: bool,
    proposal: noise.Proposal | None,
    prune: bool,
) -> Solved:
    """Run the phases. With a ``proposal`` the noise is estimated, and the solver is `Newton`."""
    sketch = None
    if problem.capacity is not None:
        problem = problem.with_whitener_applied()
        sketch = sketch_of(problem)
        proposal = proposal and noise.propose_from_sketch(problem, sketch, proposal)
    restarts = jnp.logical_not(solver.adopts(problem, given.gamma)) if has_init else True
    given = given if proposal is None else given._replace(noise=proposal.levels)
    job = _Job(solver, problem, sketch, _Plan(Phase.FINAL, given, restarts), proposal, prune)
    progress = begin(problem, given, learns_noise=proposal is not None)
    if proposal is None and not prune:
        return Solved(minimize(solver, problem, _task(job, job.final), progress).solution)

    phase, zero = Phase.FINAL if proposal is None else Phase.FIRST, jnp.int32(0)
    state = _State(_Plan(jnp.int32(phase), given, jnp.asarray(restarts)), progress, zero, zero)
    if proposal is not None:
        state = state._replace(search=thinning.begin(given), estimate=progress.solution)
    advance = partial(_advance, job)
    last = loop_until_stopped(problem.stop, lambda x: x.plan.phase != Phase.DONE, advance, state)

    status = jnp.where(last.status == 0, last.progress.solution.status, last.status)
    solution = last.progress.solution._replace(steps=last.steps, status=status)
    if proposal is None or last.search is None:
        return Solved(solution)
    return Solved(solution, last.estimate, proposal.is_from_eigenvalues & last.search.is_new)


def _task(job: _Job, plan: _Plan) -> Task:
    """What `minimize` is to do in a round."""
    phase, proposal = plan.phase, job.proposal
    is_thinning = proposal is not None and phase == Phase.THIN

    def start(part: Problem, parameters: Parameters) -> Array:
        if proposal is None and job.sketch is None:
            return job.solver.start(part, parameters)
        schedule = Schedule() if proposal is None else thinning.schedule(is_thinning)
        return dense_start(job.sketch or part, parameters, schedule)

    task = Task(start, plan.restarts, keeps_support=(phase != Phase.FIRST) & (phase != Phase.FINAL))
    if proposal is None:
        return task
    is_joint = (phase == Phase.FIRST) & ~proposal.is_from_eigenvalues
    return task._replace(
        learns_noise=is_joint | (phase == Phase.POLISH),
        holds_prior=is_thinning,
        gives_up=lambda solution: is_joint & noise.is_worth_giving_up(job.problem, solution),
    )


def _advance(job: _Job, state: _State) -> _State:
    """Run one round, and plan the next."""
    phase = state.plan.phase
    limit = jnp.where(phase == Phase.POLISH, _POLISHING_STEPS, job.solver.max_steps)
    solver = replace(job.solver, max_steps=jnp.where(phase == Phase.THIN, 0, limit))
    solution = state.progress.solution._replace(
        parameters=state.plan.parameters, steps=jnp.int32(0)
    )
    start = state.progress._replace(solution=solution)
    progress = minimize(solver, job.problem, _task(job, state.plan), start)

    state, solution = state._replace(progress=progress), progress.solution
    if job.proposal is None:
        state = state._replace(plan=_after_fit(job, solution, examine(job.problem, progress)))
    else:
        state, phase = _after_estimating(job, job.proposal, state)

    is_outgrown = solution.status == OUTGROWN
    is_reported = (phase == Phase.FINAL) | is_outgrown
    following = jnp.where(is_outgrown, Phase.DONE, state.plan.phase).astype(jnp.int32)
    return state._replace(
        plan=state.plan._replace(phase=following),
        steps=jnp.where(is_reported, solution.steps, state.steps),
        status=jnp.where(is_reported, solution.status, state.status),
    )


def _after_fit(job: _Job, solution: Solution, examined: Examined) -> _Plan:
    """The plan after FINAL or PRUNE."""
    parameters = solution.parameters
    if not job.prune:
        return _Plan(Phase.DONE, parameters)
    gamma = without_insignificant(job.problem, solution, examined)
    phase = jnp.where(jnp.any(gamma != parameters.gamma), Phase.PRUNE, Phase.DONE)
    return _Plan(phase, parameters._replace(gamma=gamma))


def _after_estimating(job: _Job, proposal: noise.Proposal, state: _State) -> tuple[_State, Array]:
    """The state with its next plan, and the phase that the last round turned out to be.

    FIRST turns out to be FINAL or THIN. So does FINAL, which is THIN if it outscores the support
    that gave its noise.
    """
    problem, progress, search, phase = job.problem, state.progress, state.search, state.plan.phase
    assert search is not None
    solution, is_first, is_polished = progress.solution, phase == Phase.FIRST, phase == Phase.POLISH
    is_beaten = (phase == Phase.FINAL) & thinning.is_beaten(problem, search, solution)
    phase = jnp.where(is_beaten, Phase.THIN, phase)

    is_in_doubt = is_first & ~(proposal.is_from_eigenvalues & noise.is_confirmed(progress))
    is_wanted = jnp.where(phase == Phase.THIN, search.is_ready(progress), job.prune & ~is_polished)
    examined = _examined_if(is_in_doubt | is_wanted, problem, progress)
    verdict = noise.judge(problem, proposal, progress, jnp.maximum(examined.misfit.dispersion, 1))
    phase = jnp.where(is_first, jnp.where(verdict.stands, Phase.FINAL, Phase.THIN), phase)

    step = thinning.step(problem, search, progress, examined, is_first & verdict.is_useless)
    thinned = _Plan(
        jnp.where(step.is_over, Phase.POLISH, Phase.THIN), step.parameters, step.restarts
    )
    # FINAL starts where a fit that was given this noise would.
    at_noise = job.final.parameters._replace(noise=solution.parameters.noise)
    plan = select(
        is_polished, job.final._replace(parameters=at_noise), _after_fit(job, solution, examined)
    )
    plan, search = select(phase == Phase.THIN, (thinned, step.search), (plan, search))
    estimate = select(is_first | is_polished, solution, state.estimate)
    return state._replace(plan=plan, search=search, estimate=estimate), phase


def _examined_if(wanted: ArrayLike, problem: Problem, progress: Progress) -> Examined:
    """`examine`, or else zeros. Under ``jit`` it is traced once, for its shapes and its use."""
    examined = jax.jit(examine)
    blank = jax.tree.map(jnp.zeros_like, examined.eval_shape(problem, progress))
    return lax.cond(wanted, lambda: examined(problem, progress), lambda: blank)
