"""The phases of a fit: estimating the noise, fitting at that noise, and pruning.

They are rounds of one loop, each with one call of `minimize`, so that a solver is compiled once:

    FIRST ──▶ THIN ──▶ POLISH ──▶ FINAL ──▶ PRUNE
      └── if its noise can be trusted ────────┘

A fit whose noise is given begins at FINAL.
"""

from dataclasses import replace
from enum import IntEnum, auto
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

    def task_of(phase: ArrayLike, restarts: ArrayLike) -> Task:
        is_thinning = proposal is not None and phase == Phase.THIN

        def start(part: Problem, parameters: Parameters) -> Array:
            if proposal is None and sketch is None:
                return solver.start(part, parameters)
            schedule = Schedule() if proposal is None else thinning.schedule(is_thinning)
            return dense_start(part if sketch is None else sketch, parameters, schedule)

        keeps_support = (phase != Phase.FIRST) & (phase != Phase.FINAL)
        if proposal is None:
            return Task(start, restarts, keeps_support)
        is_joint = (phase == Phase.FIRST) & ~proposal.is_from_eigenvalues
        return Task(
            start,
            restarts,
            keeps_support,
            learns_noise=is_joint | (phase == Phase.POLISH),
            holds_prior=is_thinning,
            gives_up=lambda solution: is_joint & noise.is_worth_giving_up(problem, solution),
        )

    if proposal is None and not prune:
        task = task_of(Phase.FINAL, restarts)
        return Solved(minimize(solver, problem, task, begin(problem, given)).solution)

    def advance(state: _State) -> _State:
        phase, parameters, _ = state.plan
        steps = jnp.select(
            [phase == Phase.THIN, phase == Phase.POLISH], [0, _POLISHING_STEPS], solver.max_steps
        )
        solution = state.progress.solution._replace(parameters=parameters, steps=jnp.int32(0))
        task, start = (
            task_of(phase, state.plan.restarts),
            state.progress._replace(solution=solution),
        )
        state = state._replace(
            progress=minimize(replace(solver, max_steps=steps), problem, task, start)
        )
        return _planned(problem, state, _Plan(Phase.FINAL, given, restarts), proposal, prune)

    zero, phase, search = jnp.int32(0), Phase.FINAL, None
    if proposal is not None:
        given = given._replace(noise=proposal.levels)
        phase, search = Phase.FIRST, thinning.begin(given)
    progress = begin(problem, given, learns_noise=proposal is not None)
    plan = _Plan(jnp.int32(phase), given, jnp.asarray(restarts))
    first = _State(plan, progress, zero, zero, search, search and progress.solution)
    last = loop_until_stopped(problem.stop, lambda x: x.plan.phase != Phase.DONE, advance, first)

    solution = last.progress.solution
    status = jnp.where(last.status == 0, solution.status, last.status)
    solution = solution._replace(steps=last.steps, status=status)
    if proposal is None or last.search is None:
        return Solved(solution)
    return Solved(solution, last.estimate, proposal.is_from_eigenvalues & last.search.is_new)


def _planned(
    problem: Problem, state: _State, final: _Plan, proposal: noise.Proposal | None, prune: bool
) -> _State:
    """The state, with a plan for the round after the one that has just ended."""
    phase, progress, search = state.plan.phase, state.progress, state.search
    solution, parameters = progress.solution, progress.solution.parameters
    is_first, is_polished = phase == Phase.FIRST, phase == Phase.POLISH
    is_wanted = prune & ~is_polished & (phase != Phase.THIN)
    if proposal is not None and search is not None:
        is_beaten = (phase == Phase.FINAL) & thinning.is_beaten(problem, search, solution)
        phase = jnp.where(is_beaten, Phase.THIN, phase)
        is_wanted |= is_first & ~(proposal.is_from_eigenvalues & noise.is_confirmed(progress))
        is_wanted |= (phase == Phase.THIN) & search.is_ready(progress)
    examined = _examined_if(is_wanted, problem, progress)

    plan = _Plan(Phase.DONE, parameters)
    if prune:
        gamma = without_insignificant(problem, solution, examined)
        pruned = _Plan(Phase.PRUNE, parameters._replace(gamma=gamma))
        plan = select(jnp.any(gamma != parameters.gamma), pruned, plan)
    if proposal is not None and search is not None:
        verdict = noise.judge(
            problem, proposal, progress, jnp.maximum(examined.misfit.dispersion, 1)
        )
        phase = jnp.where(is_first, jnp.where(verdict.stands, Phase.FINAL, Phase.THIN), phase)
        step = thinning.step(problem, search, progress, examined, is_first & verdict.is_useless)
        following = jnp.where(step.is_over, Phase.POLISH, Phase.THIN)
        thinned = _Plan(following, step.parameters, step.restarts)
        plan, search = select(phase == Phase.THIN, (thinned, step.search), (plan, search))
        # FINAL starts where a fit that was given this noise would.
        at_noise = final.parameters._replace(noise=parameters.noise)
        plan = select(is_polished, final._replace(parameters=at_noise), plan)
        estimate = select(is_first | is_polished, solution, state.estimate)
        state = state._replace(search=search, estimate=estimate)

    is_outgrown = solution.status == OUTGROWN
    is_reported = (phase == Phase.FINAL) | is_outgrown
    steps, status = select(
        is_reported, (solution.steps, solution.status), (state.steps, state.status)
    )
    plan = plan._replace(phase=jnp.where(is_outgrown, Phase.DONE, plan.phase).astype(jnp.int32))
    return state._replace(plan=plan, steps=steps, status=status)


def _examined_if(wanted: ArrayLike, problem: Problem, progress: Progress) -> Examined:
    """`examine`, or else zeros."""
    examined = jax.jit(examine)
    blank = jax.tree.map(jnp.zeros_like, examined.eval_shape(problem, progress))
    return lax.cond(wanted, lambda: examined(problem, progress), lambda: blank)
