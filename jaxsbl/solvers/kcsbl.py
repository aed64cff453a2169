"""Kalman clustered SBL with nested EM (Prasad, Murthy and Rao).

An outer step fixes the posterior of t. Inner steps then smooth x given t and update γ, which they
hold as a multiple of the outer one.
"""

from dataclasses import field, replace
from numbers import Integral
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsbl.linalg import diagonal, inner, matmul
from jaxsbl.model.evidence import Evidence
from jaxsbl.model.parts import STATIC, pytree
from jaxsbl.model.priors import LARGEST_UNKNOWN, Blocks, Prior, has_phase
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.model.scaling import Scaled
from jaxsbl.solvers.kalman import Covariances, smooth_covariances, smooth_means
from jaxsbl.solvers.splitting import SplittingSolver, is_given, surplus

_MOST_ENTRIES = 2**25
_BISECTIONS = 40


class _Outer(NamedTuple):
    """What inner steps share: the smoother's J_m and u_m, and the data whitened by Σ."""

    information: Array
    observed: Array
    data: Array


class _Moments(NamedTuple):
    """Second moments for each entry and block, as means over bins."""

    innovation: Array
    """E|x_m − ρ x_m−1|² / (1 − ρ²), and E|x_1|² first: their mean is the next γ."""
    square: Array
    """E|x_m|²."""
    lag_one: Array
    """Re E[x_m+1 x̄_m]."""


@pytree
class KCSBL(SplittingSolver):
    """KC-SBL: EM for AR(1) blocks, with a Kalman smoother along the block as its E-step.

    With ``Blocks(size, rho=None)`` the last M-step of each outer step also learns ρ; for complex
    data, `fit` learns it as for `EM`. The smoother holds blocks × blocks matrices, so
    bins × size × blocks² may not exceed 2²⁵.

    Parameters
    ----------
    shares
        As for `PCSBL`.
    inner_steps
        EM steps for each posterior of the split. With 1, a step equals one of `EM`.
    """

    inner_steps: int = field(default=1, metadata=STATIC)

    learns_prior: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.inner_steps, Integral) or self.inner_steps < 1:
            raise ValueError(f"inner_steps must be a positive integer, not {self.inner_steps!r}")

    def admit(self, scaled: Scaled) -> Scaled:
        scaled = super().admit(scaled)
        problem = scaled.problem
        if type(problem.prior) not in (Prior, Blocks):
            raise ValueError(
                "KCSBL needs Blocks whose rho is one number or None, and cannot take a correlation "
                "matrix: use the default, Newton()"
            )
        entries = problem.bins * problem.size * problem.blocks**2
        if entries > _MOST_ENTRIES:
            raise ValueError(
                f"KCSBL would hold arrays of {entries:,} entries for {problem.blocks:,} blocks of "
                f"{problem.size}, and its limit is {_MOST_ENTRIES:,}: use the default, Newton()"
            )
        return scaled

    def update(self, problem: Problem, parameters: Parameters, evidence: Evidence) -> Parameters:
        rho, given = jnp.asarray(problem.prior.report(parameters.prior)), is_given(problem)
        learns_rho = parameters.prior is not None and not has_phase(problem.prior)
        if jnp.iscomplexobj(rho):
            problem, whitened = (_demodulated(x, rho) for x in (problem, evidence.whitened))
            evidence, rho = evidence._replace(whitened=whitened), jnp.minimum(jnp.abs(rho), 1)
        parts = self.split(problem, parameters, evidence)
        outer = _Outer(parts.information, parts.observed, evidence.whitened.data)
        rho = rho.astype(evidence.cost.dtype)

        def inner_step(_: Array, moments: _Moments) -> _Moments:
            return _expect(outer, _maximise_gamma(moments, given), rho)

        moments = _expect(outer, None, rho)
        if self.inner_steps > 1:
            moments = lax.fori_loop(1, self.inner_steps, inner_step, moments)
        gamma = _maximise_gamma(moments, given)
        if learns_rho:
            parameters = parameters._replace(prior=_maximise_rho(moments, gamma, rho, given))
        return parameters._replace(gamma=parameters.gamma * gamma)


def _demodulated(problem: Problem, rho: Array) -> Problem:
    """The same model with the real correlation |ρ|, whose atoms carry the phase instead."""
    phases = jnp.exp(1j * jnp.angle(rho) * jnp.arange(problem.size, dtype=rho.real.dtype))
    columns = problem.dictionary.columns() * jnp.tile(phases, problem.blocks)
    prior = Blocks(problem.size, jnp.minimum(jnp.abs(rho), 1))
    return replace(problem, dictionary=problem.dictionary.holding(columns), prior=prior)


def _expect(outer: _Outer, gamma: Array | None, rho: Array) -> _Moments:
    """The E-step in x at ``gamma``, which is None while it is still the outer γ."""
    data, (size, blocks) = outer.data, outer.observed.shape[1:3]
    driving = jnp.where(jnp.arange(size) == 0, 1, (1 - rho) * (1 + rho))[:, None]
    moved, gamma = gamma is not None, jnp.ones(blocks, rho.dtype) if gamma is None else gamma

    def variances(gamma: Array) -> tuple[_Moments, Covariances]:
        covariances = jax.vmap(smooth_covariances, (0, None, None))(outer.information, gamma, rho)
        inverse, _, smoothed, lag_one = covariances
        information = diagonal(inverse) - inner(matmul(inverse, smoothed), inverse).sum(axis=-1)
        posterior = (
            gamma - driving * gamma**2 * information,
            diagonal(smoothed),
            diagonal(lag_one),
        )
        return _Moments(*(x.mean(axis=0) for x in posterior)), covariances

    # Over the prior of t, x keeps its own prior moments if γ has not moved. Otherwise the mismatch
    # adds a term that the derivative of the posterior variances gives exactly, in linear time.
    prior = [jnp.ones_like(driving), jnp.ones_like(driving), rho]
    if moved:
        here, slope, covariances = jax.jvp(variances, (gamma,), (1 - gamma,), has_aux=True)
        prior = [
            p + 2 * (1 - 1 / gamma) * v + d for p, v, d in zip(prior, here, slope, strict=True)
        ]
    else:
        covariances = variances(gamma)[1]

    means, scores = jax.vmap(smooth_means, (0, 0, None))(covariances, outer.observed, rho)
    added = (
        driving * gamma**2 * surplus(scores, scores, data),
        surplus(means, means, data),
        surplus(means[:, 1:], means[:, :-1], data)
        if size > 1
        else jnp.zeros((0, blocks), rho.dtype),
    )
    return _Moments(*(p + a / len(data) for p, a in zip(prior, added, strict=True)))


def _maximise_gamma(moments: _Moments, given: Array) -> Array:
    gamma = moments.innovation.mean(axis=0, where=given)
    return jnp.maximum(gamma, jnp.finfo(gamma.dtype).eps)


def _maximise_rho(moments: _Moments, gamma: Array, rho: Array, given: Array) -> Array:
    """Minimise log(1 − r²) + E|x_m − r x_m−1|² / (γ (1 − r²)) over r, expanded about ρ."""
    earlier = jnp.mean(moments.square[:-1] / gamma, where=given[1:])
    cross = jnp.mean((moments.lag_one - rho * moments.square[:-1]) / gamma, where=given[1:])
    residual = (1 - rho) * (1 + rho) * jnp.mean(moments.innovation[1:] / gamma, where=given[1:])

    def halve(_: Array, ends: Array) -> Array:
        r = ends.mean()
        change, driving = r - rho, (1 - r) * (1 + r)
        error = residual - 2 * change * cross + change**2 * earlier
        rising = r * (error - driving) + driving * (change * earlier - cross) > 0
        return ends.at[rising.astype(int)].set(r)

    return lax.fori_loop(0, _BISECTIONS, halve, jnp.array([0, LARGEST_UNKNOWN], rho.dtype))[0]
