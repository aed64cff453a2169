"""Fitting the variances: type-II maximum likelihood."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsbl.estimation.clustering import with_unit_atoms
from jaxsbl.estimation.continuing import Earlier, check_earlier, starting_values
from jaxsbl.estimation.doppler import with_learned_phase
from jaxsbl.estimation.implicit import differentiable, has_derivative, trusted_if
from jaxsbl.estimation.inference import posterior_of
from jaxsbl.estimation.noise import Proposal, propose
from jaxsbl.estimation.outliers import Weights, reweighted, with_noise
from jaxsbl.estimation.phases import Solved, solve
from jaxsbl.estimation.pruning import directions_left
from jaxsbl.estimation.result import Fit, fitted_prior
from jaxsbl.linalg import (
    abs2,
    entry_point,
    is_direct,
    is_traced,
    safe_divide,
    sequential_on_cpu,
    stop_flag,
)
from jaxsbl.model.arrays import is_complex
from jaxsbl.model.inputs import Data, Inputs, check_gamma, check_inputs
from jaxsbl.model.intercept import centred, may_have_intercept, with_constants
from jaxsbl.model.noises import ImpulsiveNoise, Noise, ScaledNoise, WhiteNoise
from jaxsbl.model.padding import padded, trimmed
from jaxsbl.model.precision import picks_precision
from jaxsbl.model.priors import Clusters, Prior, Temporal, has_phase
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.model.scaling import ZERO_NOISE, scale, user_noise
from jaxsbl.model.status import Status, first_fault, is_invalid, report_if_direct
from jaxsbl.model.temporal import first_unknowns
from jaxsbl.solvers.base import Solver
from jaxsbl.solvers.driver import OUTGROWN, Solution
from jaxsbl.solvers.newton import Newton
from jaxsbl.solvers.selection import capacities

# Targets are mostly an offset if less than this share of their power is left once centred.
_MOSTLY_OFFSET = 1e-2


@picks_precision
def fit(
    dictionary: ArrayLike,
    data: Data,
    *,
    noise: ArrayLike | Noise | None = None,
    prior: Prior | None = None,
    solver: Solver | None = None,
    init: ArrayLike | Fit | None = None,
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
        with a leading bins axis. ``None`` estimates one variance for each bin, and a `Noise` such
        as `ScaledNoise`, `SensorNoise` or `ImpulsiveNoise` estimates that model.
    prior
        `Blocks` of atoms that share a variance, `Clusters` of them whose ends are unknown,
        `Temporal` for amplitudes that change slowly, or another `Prior`. By default each atom has
        its own variance.
    solver
        By default `Newton`.
    init
        A starting γ, of shape (blocks,), or an earlier `Fit` to continue from. Its noise and ρ are
        starting values too, for whatever ``noise`` and ``prior`` leave to be learned. If it no
        longer describes the data, the fit starts afresh.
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
    earlier = init if isinstance(init, Fit) else None
    start = init.gamma if isinstance(init, Fit) else init
    gamma = None if start is None else check_gamma("init", start, inputs)
    finish = partial(
        fit_inputs, solver=solver, init=gamma, prune=bool(prune), stacklevel=5, earlier=earlier
    )
    if isinstance(noise, ImpulsiveNoise):
        inputs, first = _without_outliers(inputs, Newton(solver.tol))
        result = replace(finish(inputs), noise=first.noise, is_impulsive=True)
    elif inputs.is_noise_given or type(solver) is Newton:
        return finish(inputs)
    else:
        # The noise does not depend on the solver.
        first = fit_inputs(inputs, Newton(solver.tol), None, False, stacklevel=5)
        result = finish(check_inputs(dictionary, data, first.noise, prior))
    if is_direct():
        return result
    return replace(result, status=jnp.where(first.converged, result.status, first.status))


def _without_outliers(inputs: Inputs, solver: Newton) -> tuple[Inputs, Fit]:
    """Weighted inputs whose noise is given, and the fit that found it, with its typical noise."""
    inputs = replace(inputs, noise_model=WhiteNoise())

    def estimate(weights: Weights) -> tuple[Any, Array, Fit]:
        shaped = with_noise(inputs, weights, np.ones((), inputs.real_dtype), weighs_data=True)
        shaped = replace(shaped, noise_model=ScaledNoise(None), is_noise_given=False)
        found = fit_inputs(shaped, solver, None, prune=False, stacklevel=8)
        # A Temporal prior ties the snapshots together, so its posterior needs their weights too.
        fitted = replace(
            shaped if found.is_temporal else inputs,
            noise=found.noise,
            noise_model=WhiteNoise(),
            prior=replace(fitted_prior(found), size=inputs.prior.size).checked(),
            is_noise_given=True,
        )
        typical = replace(found, noise=_typical(found.noise, weights.rows))
        return posterior_of(fitted, found.gamma).mean, found.gamma, typical

    weights, found = reweighted(inputs, estimate)
    return with_noise(inputs, weights, found.noise, weighs_data=True), found


@entry_point
def _typical(variances: Array, weights: Array) -> Array:
    # Any sensor would do, but for those that were not measured.
    return (variances * weights).max(axis=-1)


class Route(NamedTuple):
    """Which programs a fit compiles. That changes its time, and not its answer."""

    spaces: tuple[int | None, ...]
    """See `_spaces`."""
    centres: bool
    """Whether to look for a constant atom."""


def fit_inputs(
    inputs: Inputs,
    solver: Solver,
    init: Array | None,
    prune: bool,
    stacklevel: int,
    earlier: Fit | None = None,
    route: Route | None = None,
) -> Fit:
    """`fit`, on arguments that have been checked. Only `Newton` can estimate the noise.

    ``earlier`` is the fit whose γ is ``init``, if there is one. By default the ``route`` follows
    from the inputs.
    """
    others = None if earlier is None else check_earlier(earlier, inputs)
    whole, init = padded(inputs, init) if solver.takes_padding else (inputs, init)
    spaces, centres = route or Route(_spaces(whole, solver), _may_need_centring(inputs))
    with stop_flag() as stop:
        # A direct call compiles a larger space only if the support turns out to need it.
        for tried in [(space,) for space in spaces] if is_direct() else [spaces]:
            result = _fit(whole, solver, init, others, stop, prune, tried, centres)
            if tried[-1] is None or np.asarray(result.status) != OUTGROWN:
                break
    snapshots: Any = inputs.counts[1]
    result = replace(
        result,
        gamma=trimmed(result.gamma, (inputs.blocks,)),
        noise=trimmed(result.noise, inputs.noise_shape(result.noise.ndim)),
        significant=trimmed(result.significant, (inputs.blocks,)[: np.ndim(result.significant)]),
        block_size=inputs.block_size,
        is_temporal=isinstance(inputs.prior, Temporal),
        snapshots=snapshots if is_traced(snapshots) else _as_number(float(snapshots)),
    )
    report_if_direct(result, result.status, "fit", stacklevel)
    if has_phase(inputs.prior) and not is_traced(result) and np.asarray(result.rho).imag == 0:
        result = replace(result, rho=jax.device_put(np.asarray(result.rho).real))
    return result


def _may_need_centring(inputs: Inputs) -> bool:
    # Looking at a dictionary that lies on an accelerator would copy it to the host.
    is_on_host = isinstance(inputs.dictionary, np.ndarray) or (
        is_direct() and jax.default_backend() == "cpu"
    )
    return not is_complex(inputs.dictionary) and (
        not is_on_host or may_have_intercept(inputs.dictionary, inputs.measured)
    )


def _as_number(count: float) -> float:
    return int(count) if count.is_integer() else count


def _spaces(inputs: Inputs, solver: Solver) -> tuple[int | None, ...]:
    """The values of `Problem.capacity` to try in turn, of which the last holds any support."""
    is_white = type(inputs.noise_model) in (WhiteNoise, ScaledNoise)
    # The other solvers, the steps in a prior's unknowns, and these priors work in sensor space.
    is_fixed = inputs.prior.unknowns() is None and not isinstance(inputs.prior, Clusters | Temporal)
    if type(solver) is not Newton or not is_white or not is_fixed:
        return (None,)
    return (*capacities(inputs.dictionary.shape, inputs.prior.size, inputs.width), None)


@partial(entry_point, static=("prune", "spaces", "centres"))
def _fit(
    inputs: Inputs,
    solver: Solver,
    init: Array | None,
    earlier: Earlier | None,
    stop: Array | None,
    prune: bool,
    spaces: tuple[int | None, ...],
    centres: bool,
) -> Fit:
    scaled = scale(inputs, init)
    problem, barely_varies = replace(scaled.problem, stop=stop), jnp.array(False)
    if centres:
        problem, barely_varies = with_constants(problem, inputs.measured)
    problem, given, units, fault = solver.admit(scaled._replace(problem=problem.shortened()))
    too_small = inputs.is_noise_given and jnp.any(2 * given.noise < problem.least_noise)
    proposal = norms = significant = None
    if isinstance(problem.prior, Clusters):
        problem, norms = with_unit_atoms(problem)
        given = given._replace(gamma=given.gamma * norms)
    if problem.series is not None and given.prior is not None:
        given = given._replace(prior=first_unknowns(problem))
    if earlier is not None:
        problem, significant = replace(problem, is_continued=True), earlier.significant
        given = starting_values(inputs, problem, given, units, earlier)
    if inputs.is_noise_given:
        given = given._replace(noise=jnp.maximum(given.noise, too_small * problem.least_noise))
    else:
        proposal = propose(problem, inputs.eigenvalue_rounding)
    run = sequential_on_cpu(partial(_solve_in_turn, spaces, init is not None, prune))
    solution, estimate, kept_proposal = run(solver, problem, given, proposal, significant)

    significant = np.False_
    if proposal is not None and estimate is not None:
        learned = differentiable(problem, given, estimate, spaces, learns_noise=True)[0].noise
        given = given._replace(noise=jnp.where(kept_proposal, proposal.levels, learned))
        significant = (estimate.parameters.gamma > 0) & jnp.logical_not(kept_proposal)
    parameters, cost = differentiable(problem, given, solution, spaces, learns_noise=False)
    variances = problem.variances(parameters.noise)
    unresolved = too_small | (inputs.is_single & barely_varies)
    unresolved |= _hides_signal(inputs, problem, solution)
    s = solution.s
    if norms is not None:
        parameters, s = parameters._replace(gamma=safe_divide(parameters.gamma, norms)), s * norms
    status = first_fault(
        (fault != 0, fault),
        (solution.status == OUTGROWN, OUTGROWN),
        (unresolved, Status.NEEDS_64_BITS),
        (solution.status != 0, solution.status),
        (~units.can_express(parameters.gamma, s, variances), Status.OUT_OF_RANGE),
    )

    rho = jnp.asarray(problem.prior.report(parameters.prior))
    values = (
        units.user_gamma(parameters.gamma),
        user_noise(inputs, units, variances),
        rho if jnp.iscomplexobj(rho) else rho.astype(cost.dtype),
        units.user_cost(cost, problem),
    )
    # Adding the NaN, unlike selecting it, lets the derivative be NaN too.
    blank = jnp.where(is_invalid(status), jnp.nan, 0).astype(cost.dtype)
    is_trusted = (status == 0) & has_derivative(problem, solution)
    gamma, noise, rho, cost = trusted_if(tuple(x + blank for x in values), is_trusted, status)
    optimality = solution.optimality + blank
    found = Fit(gamma, noise, rho, cost, optimality, solution.steps, status, problem.size, 0)
    return replace(found, significant=significant)


def _solve_in_turn(
    spaces: tuple[int | None, ...],
    has_init: bool,
    prune: bool,
    solver: Solver,
    problem: Problem,
    given: Parameters,
    proposal: Proposal | None,
    significant: Array | None,
) -> Solved:
    """Solve in the first of the spaces that holds the support."""

    def solve_in(capacity: int | None, start: Parameters = given) -> Solved:
        part = replace(problem, capacity=capacity)
        return solve(solver, part, start, has_init, proposal, prune, significant)

    if has_phase(problem.prior):
        return with_learned_phase(partial(solve_in, None), problem, given)
    solved = solve_in(spaces[0])
    for capacity in spaces[1:]:
        is_outgrown = solved.solution.status == OUTGROWN
        solved = lax.cond(is_outgrown, lambda _, size=capacity: solve_in(size), lambda x: x, solved)
    return solved


def _hides_signal(inputs: Inputs, problem: Problem, solution: Solution) -> Array:
    """Whether the noise is the least that the precision resolves, with maybe a signal below it."""
    if not inputs.is_coarse:
        return jnp.array(False)
    noise = solution.parameters.noise
    if not inputs.is_noise_given:
        # Where the blocks fill every direction, the noise no longer matters, however small it is.
        has_room = directions_left(problem, solution) > 0.5
        return has_room & jnp.any(noise < 1.001 * problem.least_levels)
    # With noise=0 the user accepts that level, but it should not be set by the targets' offset.
    variation = abs2(centred(problem, problem.data)).sum(axis=(1, 2))
    is_least = noise < 1.001 * ZERO_NOISE * problem.least_noise
    return jnp.any(is_least & (variation < _MOSTLY_OFFSET * problem.power))
