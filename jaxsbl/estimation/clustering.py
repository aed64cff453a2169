"""A fit under `Clusters`: find the runs, drop those that gain too little, and solve for the rest.

The atoms outside every run form one more, the background. It stays only where the noise cannot
explain what the runs leave, as with a signal that is compressible but not sparse.
"""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsbl.estimation.pruning import examine, least_gain, rough_gains, significant_gain
from jaxsbl.linalg import abs2, column_sums, loop_until_stopped, safe_divide, safe_sqrt, select
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.solvers.base import Solver
from jaxsbl.solvers.driver import Progress, Solution, Task, begin, minimize
from jaxsbl.solvers.fixed_point import MacKay
from jaxsbl.solvers.newton import Newton
from jaxsbl.solvers.runs import find_runs

# The other runs get this many steps to make up for one that is dropped on trial.
_TRIAL_STEPS = 2
# Even without pruning, a run must gain this much log-evidence.
_LEAST_GAIN = 2.0
# The background's profile comes from the data, and so fits some noise. It must gain this much more
# for each degree of freedom that it uses.
_PROFILE_PRICE = 1.0


def with_unit_atoms(problem: Problem) -> tuple[Problem, Array]:
    """The problem whose whitened atoms have unit norm, and the squared norms that they had.

    The atoms of a run then share a power at the sensors, so that their own units do not matter.
    """
    columns = problem.dictionary.columns()
    squares = abs2(columns)
    if not problem.has_white_noise:
        # Each sensor then counts in units of its own data.
        squares = safe_divide(squares, abs2(problem.data).sum(axis=-1, keepdims=True))
    norms = column_sums(squares).sum(axis=0)
    dictionary = problem.dictionary.holding(columns * safe_divide(1, safe_sqrt(norms)))
    return replace(problem, dictionary=dictionary), norms


class _Trials(NamedTuple):
    kept: Progress
    dropping: Array
    """The run that the next round drops on trial, or −1."""
    is_needed: Array
    """Which atoms are in a run that a trial could not drop."""
    limit: Array
    """The gain that the run must have."""
    is_last: Array
    is_over: Array


def solve_clusters(
    solver: Solver,
    problem: Problem,
    given: Parameters,
    restarts: ArrayLike,
    learns_noise: bool,
    prune: bool,
) -> Solution:
    """The solution, with its runs."""
    if type(solver) is Newton:
        # A run need not fit in a working set. Runs are few and strong, where this rule is quick.
        solver = MacKay(solver.tol, solver.max_steps)
    progress = begin(problem, given, learns_noise)
    is_atom = jnp.any(problem.dictionary.columns() != 0, axis=(0, 1))
    runs, found, factor = find_runs(
        problem, given, progress.factor, is_atom, learns_noise, restarts
    )
    problem = replace(problem, runs=runs)
    solution = progress.solution._replace(parameters=found)
    task = Task(solver.start, restarts=False, keeps_support=True, learns_noise=learns_noise)

    def advance(state: _Trials) -> _Trials:
        kept, is_dropped = state.kept.solution, runs.labels == state.dropping
        parameters = kept.parameters._replace(gamma=kept.parameters.gamma * ~is_dropped)
        start = state.kept._replace(
            solution=kept._replace(parameters=parameters, steps=jnp.int32(0))
        )
        steps = jnp.where(state.is_last, solver.max_steps, _TRIAL_STEPS)
        trial = minimize(replace(solver, max_steps=steps), problem, task, start)
        loss = problem.nats * (trial.solution.cost - kept.cost)
        fails = (state.dropping >= 0) & ~(loss < state.limit)
        progress, is_needed = select(fails, state.kept, trial), state.is_needed | is_dropped
        dropping, limit = _next_trial(problem, progress, is_needed, prune)
        return _Trials(progress, dropping, is_needed, limit, dropping < 0, state.is_last)

    no, start = jnp.array(False), progress._replace(solution=solution, factor=factor)
    first = _Trials(start, jnp.int32(-1), ~is_atom, jnp.zeros_like(solution.cost), no, no)

    def unfinished(state: _Trials) -> Array:
        return ~(state.is_over & state.is_last)

    last = loop_until_stopped(problem.stop, unfinished, advance, first)
    return last.kept.solution._replace(runs=runs.labels)


def _next_trial(
    problem: Problem, progress: Progress, is_needed: Array, prune: bool
) -> tuple[Array, Array]:
    """The background, or else the weakest run that may gain too little; and what it must gain."""
    assert problem.runs is not None
    solution, runs = progress.solution, problem.runs.labels
    limit: ArrayLike = _LEAST_GAIN
    if prune:
        limit = least_gain(problem, solution, examine(problem, progress))
    # This is too low if the atoms are coherent, which is why a trial decides.
    gains = (
        jnp.zeros(len(runs) + 2, solution.cost.dtype).at[runs].add(rough_gains(problem, solution))
    )
    gains = jnp.where(runs == 0, -1, gains[runs])
    gains = jnp.where((solution.parameters.gamma > 0) & ~is_needed, gains, jnp.inf)
    weakest = jnp.where(gains.min() < limit, runs[gains.argmin()], -1)
    freedom = jnp.sum(solution.parameters.gamma * solution.s, where=runs == 0) / problem.bins
    of_background = jnp.maximum(limit, significant_gain(problem)) + _PROFILE_PRICE * freedom
    return weakest, jnp.where(weakest == 0, of_background, limit)
