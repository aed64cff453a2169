"""Fitting the variances: type-II maximum likelihood."""

from dataclasses import replace
from functools import partial

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsbl.estimation import pruning
from jaxsbl.estimation.implicit import differentiable, has_derivative, trusted_if
from jaxsbl.estimation.result import Fit
from jaxsbl.estimation.routes import solve
from jaxsbl.linalg import abs2, entry_point, stop_flag
from jaxsbl.model.inputs import Data, Inputs, check_gamma, check_inputs
from jaxsbl.model.intercept import centred, find_constants
from jaxsbl.model.precision import picks_precision
from jaxsbl.model.priors import Blocks
from jaxsbl.model.problem import Problem
from jaxsbl.model.scaling import ZERO_NOISE, scale
from jaxsbl.model.status import Status, first_fault, is_invalid, report_if_direct
from jaxsbl.solvers.base import Solver
from jaxsbl.solvers.newton import Newton

# Targets are mostly an offset if less than this share of their power is left once centred.
_MOSTLY_OFFSET = 1e-2


@picks_precision
def fit(
    dictionary: ArrayLike,
    data: Data,
    *,
    noise: ArrayLike | None = None,
    prior: Blocks | None = None,
    solver: Solver | None = None,
    init: ArrayLike | None = None,
    prune: bool = False,
) -> Fit:
    """Find the variances γ that minimise log|Σ| + tr(Σ⁻¹ S), where Σ = noise + Σ_b γ_b Φ_b C Φ_bᴴ.

    Parameters
    ----------
    dictionary
        Φ, of shape (sensors, atoms), or (bins, sensors, atoms) for one γ shared by several bins.
    data
        Of shape (sensors,) or (sensors, snapshots), or a `Covariance`; with bins, a leading bins
        axis.
    noise
        A variance (0 is the smallest that the precision resolves), one for each sensor, or a
        covariance, whose null space counts as not measured; with bins, a scalar or any of these
        with a leading bins axis. ``None`` estimates one variance for each bin.
    prior
        `Blocks` of atoms that share a variance. By default each atom has its own.
    solver
        By default `Newton`.
    init
        A starting γ, of shape (blocks,).
    prune
        Whether to drop the blocks whose gain in evidence is not significant, and refit.

    Returns
    -------
    Fit
        A direct call raises ``ValueError`` for invalid values, and warns if it does not converge.
        Under ``jit``, ``vmap`` or ``grad``, see ``Fit.status``.

    Examples
    --------
    >>> import numpy as np, jaxsbl
    >>> dictionary = np.random.default_rng(0).standard_normal((20, 50))
    >>> result = jaxsbl.fit(dictionary, 3 * dictionary[:, 7], noise=1e-3)
    >>> np.flatnonzero(result.gamma).tolist(), round(float(result.gamma[7]), 1)
    ([7], 9.0)
    """
    inputs = check_inputs(dictionary, data, noise, prior)
    solver = Newton() if solver is None else solver
    if not isinstance(solver, Solver):
        raise ValueError(f"solver must be a solver object such as Newton(), not {solver!r}")
    if prune not in (True, False):
        raise ValueError(f"prune must be True or False, not {prune!r}")
    gamma = None if init is None else check_gamma("init", init, inputs)
    return fit_inputs(inputs, solver, gamma, bool(prune), stacklevel=5)


def fit_inputs(
    inputs: Inputs, solver: Solver, init: Array | None, prune: bool, stacklevel: int
) -> Fit:
    """`fit`, on arguments that have been checked."""
    with stop_flag() as stop:
        result = _fit(inputs, solver, init, prune, stop)
    report_if_direct(result, result.status, "fit", stacklevel)
    return result


@partial(entry_point, static="prune")
def _fit(
    inputs: Inputs, solver: Solver, init: Array | None, prune: bool, stop: Array | None
) -> Fit:
    scaled = scale(inputs, init)
    constants, barely_varies = find_constants(scaled.problem.dictionary)
    problem, start, units, fault = solver.admit(scaled.shortened())
    problem = replace(problem, constants=constants, stop=stop)
    least = problem.least_noise
    too_small = jnp.any(2 * start.noise < least)
    start = start._replace(noise=jnp.maximum(start.noise, too_small * least))
    given, solution = solve(inputs, solver, problem, start, init is not None)
    unresolved = (
        too_small | (inputs.is_single & barely_varies) | _hides_signal(inputs, problem, given.noise)
    )
    if prune:
        solution = pruning.prune(problem, solution, solver.tol)
    status = first_fault(
        (fault != 0, fault),
        (unresolved, Status.NEEDS_64_BITS),
        (solution.status != 0, solution.status),
        (~units.can_express(solution.parameters, solution.s), Status.OUT_OF_RANGE),
    )

    parameters, cost = differentiable(problem, given, solution)
    values = (
        units.user_gamma(parameters.gamma),
        inputs.restore_noise(units.user_noise(parameters.noise)),
        jnp.zeros_like(cost) if parameters.rho is None else parameters.rho,
        units.user_cost(cost, problem),
    )
    # Adding the NaN, unlike selecting it, lets the derivative be NaN too.
    blank = jnp.where(is_invalid(status), jnp.nan, 0).astype(cost.dtype)
    gamma, noise, rho, cost = trusted_if(
        tuple(value + blank for value in values),
        (status == 0) & has_derivative(problem, solution),
        status,
    )
    optimality = solution.optimality + blank
    return Fit(
        gamma, noise, rho, cost, optimality, solution.steps, status, inputs.size, inputs.snapshots
    )


def _hides_signal(inputs: Inputs, problem: Problem, noise: Array) -> Array:
    """Whether the noise is the least that the precision resolves, with maybe a signal below it."""
    if not inputs.is_coarse:
        return jnp.array(False)
    if inputs.noise is None:
        return jnp.any(noise < 1.001 * problem.least_noise)
    # With noise=0 the user accepts that level, but it should not be set by the targets' offset.
    variation = abs2(centred(problem, problem.data)).sum(axis=(1, 2))
    is_least = noise < 1.001 * ZERO_NOISE * problem.least_noise
    return jnp.any(is_least & (variation < _MOSTLY_OFFSET * problem.power))
