"""From a solution in scaled units to the `Fit` that a user gets."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsbl.estimation.implicit import trusted_if
from jaxsbl.estimation.result import Fit
from jaxsbl.linalg import is_traced
from jaxsbl.model.inputs import Inputs
from jaxsbl.model.padding import trimmed
from jaxsbl.model.priors import Temporal, has_phase
from jaxsbl.model.problem import Problem
from jaxsbl.model.scaling import Units, user_noise
from jaxsbl.model.status import is_invalid, report_if_direct
from jaxsbl.solvers.driver import Solution


def as_user_fit(
    inputs: Inputs, problem: Problem, units: Units, solution: Solution, is_trusted: Array
) -> Fit:
    """In the user's units. It is NaN for invalid inputs, as is its derivative unless trusted."""
    parameters, cost, status = solution.parameters, solution.cost, solution.status
    rho = jnp.asarray(problem.prior.report(parameters.prior))
    values = (
        units.user_gamma(parameters.gamma),
        user_noise(inputs, units, problem.variances(parameters.noise)),
        rho if jnp.iscomplexobj(rho) else rho.astype(cost.dtype),
        units.user_cost(cost, problem),
    )
    # Adding the NaN, unlike selecting it, lets the derivative be NaN too.
    blank = jnp.where(is_invalid(status), jnp.nan, 0).astype(cost.dtype)
    gamma, noise, rho, cost = trusted_if(tuple(x + blank for x in values), is_trusted, status)
    optimality = solution.optimality + blank
    return Fit(gamma, noise, rho, cost, optimality, solution.steps, status, problem.size, 0)


def reported(result: Fit, inputs: Inputs, stacklevel: int) -> Fit:
    """The fit without any padding, once a direct call has raised or warned for its status."""
    snapshots: Any = inputs.snapshots
    result = replace(
        result,
        gamma=trimmed(result.gamma, (inputs.blocks,)),
        noise=trimmed(result.noise, inputs.noise_shape(result.noise.ndim)),
        significant=trimmed(result.significant, (inputs.blocks,)[: np.ndim(result.significant)]),
        block_size=inputs.block_size,
        is_temporal=isinstance(inputs.prior, Temporal),
        snapshots=snapshots if is_traced(snapshots) else _as_number(float(snapshots)),
    )
    report_if_direct(result, result.status, "fit", stacklevel + 1)
    if has_phase(inputs.prior) and not is_traced(result) and np.asarray(result.rho).imag == 0:
        result = replace(result, rho=jax.device_put(np.asarray(result.rho).real))
    return result


def _as_number(count: float) -> float:
    return int(count) if count.is_integer() else count
