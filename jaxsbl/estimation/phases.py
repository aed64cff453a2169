"""The phases of a fit: estimating the noise, fitting at that noise, and pruning.

They are rounds of one loop, each with one call of `minimize`, so that a solver is compiled once:

    FIRST ──▶ THIN ──▶ POLISH ──▶ FINAL ──▶ PRUNE
      └── if its noise can be trusted ────────┘

A fit whose noise is given begins at FINAL.
"""

from enum import IntEnum, auto
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsbl.estimation.noise import (
    E,
    Proposal,
    absorbed_share,
    is_confirmed,
    price,
    propose_from_sketch,
)
from jaxsbl.estimation.pruning import Examined, examine, significant_gain
from jaxsbl.linalg import loop_until_stopped, select
from jaxsbl.model.evidence import Evidence, in_support
from jaxsbl.model.parts import pytree
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.model.status import Status
from jaxsbl.solvers.base import Solver
from jaxsbl.solvers.driver import OUTGROWN, Progress, Solution, Task, begin, minimize
from jaxsbl.solvers.fixed_point import MacKay
from jaxsbl.solvers.newton import Newton
from jaxsbl.solvers.start import Schedule, dense_start, sketch_of


class Phase(IntEnum):
    FIRST = auto()
    """Fit every block, at the noise that eigenvalues propose or else learning it too."""
    THIN = auto()
    """Take a few rough steps on a support, score it, and drop its weakest blocks."""
    POLISH = auto()
    """Maximise the evidence of the best-scoring support, in γ and the noise."""
    FINAL = auto()
    """Fit every block, with the noise held."""
    PRUNE = auto()
    """Refit, after dropping blocks that are not significant."""
    DONE = auto()


# FIRST's noise stands if weak blocks absorb under this share, and is given up at twice as much.
_HARMLESS = E("HARM", 0.04)
# A round of THIN has this tolerance and these steps, and then drops up to this share of the blocks.
_ROUGH_TOL, _ROUGH_STEPS, _DROPPED = 0.1, int(E("RS", 2)), E("DROP", 0.2)
# No scan follows a pass's dense start, so its floor must fall low enough to show weak sources.
_THOROUGH = Schedule(steps=int(E("DS", 10)), decay=E("DD", 0.45), keeps_more=True)
# A pass starts at half of the best estimate so far, or else this far below the pass before.
_DESCENT, _MAX_PASSES = E("DESC", 30), 6
_POLISHING_STEPS = 200


class _Model(NamedTuple):
    """A support that THIN has scored."""

    parameters: Parameters
    cost: Array
    price: Array
    dispersion: Array


class _Search(NamedTuple):
    """The search for the best support, in passes that each thin a dense start until it is hopeless."""

    best: _Model
    improved: Array
    """Whether this pass has found a clearly better one."""
    levels: Array
    """At which this pass started."""
    passes: Array
    dispersion: Array
    """By which this pass discounts the snapshots."""


class _Round(NamedTuple):
    phase: Array
    start: Progress
    restarts: Array
    steps: Array
    status: Array
    """The steps and the status of the fit before it was pruned."""
    search: _Search | None = None
    estimate: Solution | None = None
    """The solution that gave the noise."""


class Solved(NamedTuple):
    solution: Solution
    estimate: Solution | None
    """The solution that gave the noise, if that was estimated."""
    kept_proposal: ArrayLike


@pytree
class _RoughOrNewton(Newton):
    """Newton's method, or else MacKay's rule, whose steps cost far less."""

    is_rough: ArrayLike = False

    def update(self, problem: Problem, parameters: Parameters, evidence: Evidence) -> Parameters:
        rules = MacKay().update, partial(Newton.update, self)
        return lax.cond(self.is_rough, *(partial(f, problem, parameters, evidence) for f in rules))


def solve(
    solver: Solver,
    problem: Problem,
    given: Parameters,
    has_init: bool,
    proposal: Proposal | None,
    prune: bool,
) -> Solved:
    """Run the phases. With a ``proposal`` the noise is estimated, which needs `Newton`."""
    sketch = None
    if problem.capacity is not None:
        if problem.dictionary.whitener is not None and problem.dictionary.whitener.ndim == 3:
            # Applying it in every step would cost sensors² × atoms.
            problem = problem.with_rows(problem.joined())
        sketch = sketch_of(problem)
        proposal = None if proposal is None else propose_from_sketch(problem, sketch, proposal)
    is_fresh = jnp.logical_not(solver.adopts(problem, given.gamma)) if has_init else True

    def start(schedule: Schedule, part: Problem, parameters: Parameters) -> Array:
        if proposal is None and sketch is None:
            return solver.start(part, parameters)
        return dense_start(part if sketch is None else sketch, parameters, schedule)

    if proposal is None and not prune:
        task = Task(partial(start, Schedule()), restarts=is_fresh)
        return Solved(minimize(solver, problem, task, begin(problem, given)).solution, None, False)

    def run_round(state: _Round) -> Progress:
        phase = state.phase
        if proposal is None:
            task = Task(partial(start, Schedule()), state.restarts, phase == Phase.PRUNE)
            return minimize(solver, problem, task, state.start)
        is_rough = phase == Phase.THIN
        is_joint = (phase == Phase.FIRST) & ~proposal.is_from_eigenvalues
        task = Task(
            start=partial(start, select(is_rough, _THOROUGH, Schedule())),
            restarts=state.restarts,
            keeps_support=(phase != Phase.FIRST) & (phase != Phase.FINAL),
            learns_noise=is_joint | is_rough | (phase == Phase.POLISH),
            gives_up=lambda found: is_joint & (absorbed_share(problem, found) > 2 * _HARMLESS),
        )
        steps = jnp.where(phase == Phase.POLISH, _POLISHING_STEPS, solver.max_steps)
        limits = select(is_rough, (_ROUGH_TOL, _ROUGH_STEPS), (solver.tol, steps))
        return minimize(_RoughOrNewton(*limits, is_rough), problem, task, state.start)

    def advance(state: _Round) -> _Round:
        progress = run_round(state)
        solution, phase = progress.solution, state.phase
        state = state._replace(start=progress, restarts=jnp.array(False))
        if proposal is not None:
            is_estimate = (phase == Phase.FIRST) | (phase == Phase.POLISH)
            state = state._replace(estimate=select(is_estimate, solution, state.estimate))
            phase = _after_first(problem, proposal, progress, phase)
        if proposal is None or prune:
            state = _examined(problem, state._replace(phase=phase), prune)
        else:
            thin = partial(_examined, problem, state._replace(phase=phase), prune)
            state = lax.cond(phase == Phase.THIN, thin, lambda: _ended(state, phase))
        if proposal is not None:
            # After POLISH comes the fit at its noise, from where any other fit would start.
            is_polished = phase == Phase.POLISH
            final = _moved(state, solution.parameters._replace(gamma=given.gamma))
            final = final._replace(phase=jnp.int32(Phase.FINAL), restarts=jnp.asarray(is_fresh))
            state = select(is_polished, final, state)
        return state._replace(phase=jnp.where(solution.status == OUTGROWN, Phase.DONE, state.phase))

    zero = jnp.int32(0)
    first = _Round(jnp.int32(Phase.FINAL), begin(problem, given), jnp.asarray(is_fresh), zero, zero)
    if proposal is not None:
        given = given._replace(noise=proposal.levels)
        infinity, one = jnp.array(jnp.inf, given.gamma.dtype), jnp.ones((), given.gamma.dtype)
        search = _Search(_Model(given, infinity, one, one), jnp.array(True), given.noise, zero, one)
        first = first._replace(phase=jnp.int32(Phase.FIRST), start=begin(problem, given))
        first = first._replace(search=search, estimate=first.start.solution)
    last = loop_until_stopped(problem.stop, lambda x: x.phase != Phase.DONE, advance, first)
    solution = last.start.solution
    status = jnp.where(
        (last.status == 0) | (solution.status == OUTGROWN), solution.status, last.status
    )
    kept = proposal is not None and proposal.is_from_eigenvalues & (
        last.search.best.cost == jnp.inf
    )
    return Solved(solution._replace(steps=last.steps, status=status), last.estimate, kept)


def _after_first(problem: Problem, proposal: Proposal, progress: Progress, phase: Array) -> Array:
    """FIRST turns out to have been FINAL, or else a round of THIN."""
    solution = progress.solution
    is_harmless = (solution.status != Status.MAX_STEPS) & (
        absorbed_share(problem, solution) < _HARMLESS
    )
    stands = jnp.where(proposal.is_from_eigenvalues, is_confirmed(problem, progress), is_harmless)
    return jnp.where(
        phase == Phase.FIRST, jnp.where(stands, Phase.FINAL, Phase.THIN), phase
    ).astype(jnp.int32)


def _ended(state: _Round, phase: Array) -> _Round:
    solution = state.start.solution
    steps, status = select(
        phase == Phase.FINAL, (solution.steps, solution.status), (state.steps, state.status)
    )
    return state._replace(phase=jnp.int32(Phase.DONE), steps=steps, status=status)


def _moved(state: _Round, parameters: Parameters) -> _Round:
    solution = state.start.solution._replace(parameters=parameters, steps=jnp.int32(0))
    return state._replace(start=state.start._replace(solution=solution))


def _examined(problem: Problem, state: _Round, prune: bool) -> _Round:
    """The next round after one of THIN, FINAL or PRUNE."""
    solution, is_thinning = state.start.solution, state.phase == Phase.THIN
    parameters, examined = solution.parameters, examine(problem, state.start)
    gamma, gains = parameters.gamma, examined.gains.gains
    limit = significant_gain(problem, examined.misfit)
    if state.search is not None:
        share = (_DROPPED * jnp.count_nonzero(gains < jnp.inf)).astype(int)
        limit = jnp.where(is_thinning, jnp.maximum(jnp.sort(gains)[share], 0), limit)
    kept = gamma.at[examined.blocks].multiply(~examined.gains.droppable(limit), unique_indices=True)
    # Solvers other than Newton leave many blocks that are only on their way to zero.
    kept *= is_thinning | in_support(gamma, solution.s, solution.q)
    has_dropped = jnp.any(kept != gamma)
    thinned = _moved(state, parameters._replace(gamma=kept))

    ended = _ended(state, state.phase)
    pruned = ended._replace(phase=jnp.int32(Phase.PRUNE), start=thinned.start)
    after_fit = select(has_dropped, pruned, ended) if prune else ended
    if state.search is None:
        return after_fit
    return select(
        is_thinning, _after_thinning(problem, thinned, solution, examined, has_dropped), after_fit
    )


def _after_thinning(
    problem: Problem, thinned: _Round, solution: Solution, examined: Examined, has_dropped: Array
) -> _Round:
    search: Any = thinned.search

    def evidence(model: _Model) -> Array:
        return -problem.nats / search.dispersion * model.cost

    model = _Model(
        solution.parameters,
        solution.cost,
        price(problem, solution.parameters.gamma),
        examined.misfit.dispersion,
    )
    best_score = evidence(search.best) - search.best.price
    lead = evidence(model) - model.price - best_score
    best, improved = select(lead > 0, model, search.best), search.improved | (lead > 1)
    search = search._replace(best=best, improved=improved)
    # Stop once the evidence is below the best score: dropping blocks cannot raise the evidence,
    # and a price is never negative.
    goes_on = has_dropped & (evidence(model) > best_score)

    below = best.parameters.noise / 2
    levels = jnp.where(below < search.levels, below, search.levels / _DESCENT)
    levels = jnp.maximum(levels, problem.least_levels)
    is_discounted = best.dispersion > 1.5 * search.dispersion
    again = (improved | is_discounted) & (search.passes + 1 < _MAX_PASSES)
    dispersion = jnp.where(is_discounted, best.dispersion, search.dispersion)
    levels = jnp.where(is_discounted, below, levels)
    next_pass = _moved(
        thinned, best.parameters._replace(noise=jnp.where(again, levels, best.parameters.noise))
    )._replace(
        phase=jnp.where(again, Phase.THIN, Phase.POLISH).astype(jnp.int32),
        restarts=again,
        search=_Search(best, jnp.array(False), levels, search.passes + 1, dispersion),
    )
    return select(goes_on, thinned._replace(search=search), next_pass)
