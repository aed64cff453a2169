"""Learning a dictionary's parameters by maximising the evidence."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike
from tqdm import tqdm

from jaxsbl.estimation.fitting import fit
from jaxsbl.estimation.result import Fit
from jaxsbl.linalg import entry_point
from jaxsbl.model.arrays import as_array
from jaxsbl.model.inputs import Covariance, Data
from jaxsbl.model.status import ConvergenceWarning, is_invalid, raise_if_direct

_LBFGS = optax.lbfgs()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Learned:
    """The result of `learn`.

    Attributes
    ----------
    params
        The parameters after the last step.
    fit
        The fit at those parameters, with a leading axis if the data is batched.
    costs
        The cost, as a mean over a batch, before the first step and after each one.
    masked
        For each entry of ``costs``, how many fits did not converge, and so gave no gradient.
    """

    params: Any
    fit: Fit
    costs: Array
    masked: Array


def learn(
    build_dictionary: Callable[[Any], ArrayLike],
    params: Any,
    data: Data,
    *,
    optimizer: optax.GradientTransformation | None = None,
    steps: int = 50,
    batched: bool = False,
    progress: bool = True,
    **fit_options: Any,
) -> Learned:
    """Lower ``fit(build_dictionary(params), data).cost``, starting each fit from the one before.

    Parameters
    ----------
    build_dictionary
        A function that JAX can differentiate.
    params
        Its starting argument: any pytree of real or complex arrays.
    data
        As for `fit`, with a further leading axis if ``batched``.
    optimizer
        Any of optax. By default L-BFGS, which needs no learning rate.
    steps
        Of the optimiser.
    batched
        Whether the data is several sets, which share the dictionary and each have their own γ.
    progress
        Whether to show a progress bar.
    fit_options
        Passed to `fit`, and shared by a batch.
    """
    if not isinstance(steps, Integral) or steps < 0:
        raise ValueError(f"steps must be a non-negative integer, not {steps!r}")
    optimizer = _LBFGS if optimizer is None else optimizer
    # A weak type would change after the first step, and the step would compile twice.
    params = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x, float)), params)
    sets = data if isinstance(data, Covariance) else as_array("data", data)
    sets = sets if batched else jax.tree.map(lambda x: jnp.asarray(x)[None], sets)
    prune = fit_options.pop("prune", False)

    fits = _fit_all(build_dictionary, prune, params, sets, fit_options, None)
    if is_invalid(fits.status).all():
        raise_if_direct(None, fits.status[0])
    fit_options.pop("init", None)
    state, following, history = optimizer.init(params), params, []
    state = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), state)
    for _ in (bar := tqdm(range(steps + 1), "learn", unit="step", disable=not progress)):
        params = following
        following, state, fits, cost = _step(
            build_dictionary, prune, optimizer, params, state, sets, fit_options, fits.gamma
        )
        history.append((float(cost), int(jnp.sum(~fits.converged))))
        bar.set_postfix(cost=f"{cost:.6g}", masked=history[-1][1], refresh=False)

    costs, masked = map(jnp.asarray, zip(*history, strict=True))
    if not fits.converged.all():
        message = (
            f"{masked[-1]} of the last {fits.status.size} fits did not converge: see fit.status"
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return Learned(params, fits if batched else jax.tree.map(lambda x: x[0], fits), costs, masked)


@partial(entry_point, static=("build", "prune"))
def _fit_all(
    build: Callable, prune: bool, params: Any, sets: Data, options: dict, gamma: Array | None
) -> Fit:
    dictionary = build(params)

    def fit_one(data: Data, gamma: Array | None) -> Fit:
        start: dict = {} if gamma is None else {"init": jnp.nan_to_num(gamma)}
        return fit(dictionary, data, prune=prune, **options, **start)

    return jax.vmap(fit_one)(sets, gamma)


@partial(entry_point, static=("build", "prune", "optimizer"))
def _step(
    build: Callable,
    prune: bool,
    optimizer: optax.GradientTransformation,
    params: Any,
    state: optax.OptState,
    sets: Data,
    options: dict,
    gamma: Array,
) -> tuple[Any, optax.OptState, Fit, Array]:
    """The next parameters and state, and the fits and their mean cost at ``params``."""

    def mean_cost(params: Any, gamma: Array) -> tuple[Array, Fit]:
        fits = _fit_all(build, prune, params, sets, options, gamma)
        costs = jnp.where(fits.converged, fits.cost, lax.stop_gradient(fits.cost))
        return jnp.mean(costs, where=~is_invalid(fits.status)), fits

    (cost, fits), gradient = jax.value_and_grad(mean_cost, has_aux=True)(params, gamma)
    # JAX's gradient in a complex parameter is the conjugate of the direction of ascent.
    ascent = jax.tree.map(jnp.conj, gradient)
    updates, state = optax.with_extra_args_support(optimizer).update(
        ascent,
        state,
        params,
        value=cost,
        grad=ascent,
        value_fn=lambda p: mean_cost(p, fits.gamma)[0],
    )
    return optax.apply_updates(params, updates), state, fits, cost
