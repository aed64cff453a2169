"""The route to a solution: which solvers run on a problem, and where its noise comes from."""

from dataclasses import replace
from functools import partial

from jax import lax

from jaxsbl.estimation.noise import estimate_noise, least_squares_noise, suits_least_squares
from jaxsbl.linalg import sequential_on_cpu
from jaxsbl.model.inputs import Inputs
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.solvers.base import Solver
from jaxsbl.solvers.driver import Solution, minimize
from jaxsbl.solvers.newton import Newton
from jaxsbl.solvers.ridge import minimize_ridge
from jaxsbl.solvers.selection import ridge_sizes


def solve(
    inputs: Inputs, solver: Solver, problem: Problem, given: Parameters, started: bool
) -> tuple[Parameters, Solution]:
    """``given`` with any estimate of the noise, and the solution, from its γ if ``started``."""
    finish = sequential_on_cpu(partial(_finish, started))
    is_default = type(solver) is Newton
    if inputs.noise is None and not suits_least_squares(inputs):
        # Maximising in γ and the noise together also gives the default solver's answer.
        newton = solver if is_default else Newton(solver.tol)
        joint = _attempt(newton, replace(problem, learn_noise=True), given)
        noise = estimate_noise(problem, given, inputs.eigenvalue_rounding, solver.tol, joint)
        given = given._replace(noise=noise)
        return given, finish(solver, problem, given, joint if is_default else None)

    if inputs.noise is None:
        given = given._replace(noise=least_squares_noise(problem, given.noise))
    attempt = _attempt(solver, problem, given) if is_default else None
    return given, finish(solver, problem, given, attempt)


def _attempt(newton: Solver, problem: Problem, start: Parameters) -> Solution | None:
    """Try a small support, if the shape makes one likely."""
    return minimize_ridge(newton, problem, start) if ridge_sizes(problem) else None


def _finish(
    started: bool, solver: Solver, problem: Problem, start: Parameters, attempt: Solution | None
) -> Solution:
    def afresh() -> Solution:
        gamma = solver.start(problem, start, started)
        return minimize(solver, problem, start._replace(gamma=gamma))

    return afresh() if attempt is None else lax.cond(attempt.ended, lambda: attempt, afresh)
