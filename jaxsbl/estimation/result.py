"""The result of a fit."""

from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike

from jaxsbl.linalg import is_concrete, is_traced
from jaxsbl.model.inputs import Data, Inputs, check_gamma, check_inputs
from jaxsbl.model.precision import keep_double
from jaxsbl.model.priors import Blocks, Prior, Temporal
from jaxsbl.model.status import Status

_NUMBERS = "block_size", "snapshots", "is_impulsive", "is_temporal"


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, repr=False)
class Fit:
    """Fitted variances, in the user's units. Under ``vmap`` each array gains a leading axis.

    Attributes
    ----------
    gamma
        The variance γ of each block, of shape (blocks,).
    noise
        The noise that was used or estimated, in the form that it was given; with bins, always with
        a leading bins axis.
    rho
        The correlation within blocks or in time, given or learned: ρ, or else the matrix C. A ρ
        learned from complex data is complex, unless a direct call finds no significant phase.
    cost
        log|Σ| + tr(Σ⁻¹ S), summed over bins.
    optimality
        The distance from a stationary point over every block, or over those that pruning kept.
    steps
        Steps that the solver took.
    status
        A `Status` code.
    block_size, snapshots
        Of the problem that was fitted. Unequal blocks have a tuple of sizes.
    is_impulsive
        Whether the noise was `ImpulsiveNoise`, so that applying the fit weights outliers down.
    is_temporal
        Whether the prior was `Temporal`, so that ``rho`` is the correlation of snapshots.
    significant
        Which blocks gave the estimate of the noise, for ``init`` to continue from. It is a single
        False if the noise was given.
    """

    gamma: Array
    noise: Array
    rho: Array
    cost: Array
    optimality: Array
    steps: Array
    status: Array
    block_size: Any
    snapshots: float
    is_impulsive: bool = False
    is_temporal: bool = False
    significant: Any = np.False_

    def __post_init__(self) -> None:
        # np.savez stores numbers as arrays, which JAX cannot take as a tree's structure.
        for name in _NUMBERS:
            if isinstance(value := getattr(self, name), np.ndarray) and not value.ndim:
                object.__setattr__(self, name, value.item())
        if isinstance(self.block_size, np.ndarray):
            object.__setattr__(self, "block_size", tuple(self.block_size.tolist()))

    def tree_flatten_with_keys(self) -> tuple[list, tuple]:
        # The snapshots are a leaf only if they were traced, as those of a Covariance can be.
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        static = [name for name in _NUMBERS if isinstance(values[name], Real | tuple)]
        numbers = {name: values.pop(name) for name in static}
        leaves = [(GetAttrKey(name), value) for name, value in values.items()]
        return leaves, (tuple(values), tuple(numbers.items()))

    @classmethod
    def tree_unflatten(cls, structure: tuple, leaves: list) -> "Fit":
        names, numbers = structure
        return cls(**dict(zip(names, leaves, strict=True)), **dict(numbers))

    @property
    def converged(self) -> Array:
        """Whether the inputs were valid and the optimality met the solver's tolerance."""
        return self.status == int(Status.CONVERGED)

    def __repr__(self) -> str:
        if not is_concrete(self.status) or is_traced(self):
            return f"Fit(gamma={self.gamma!r}, ...)"
        blocks = self.gamma.shape[-1]
        if self.status.ndim:
            converged = np.count_nonzero(self.converged)
            return f"Fit({converged} of {self.status.size} trials converged, {blocks} blocks each)"
        has_rho = (self.block_size != 1 or self.is_temporal) and not self.rho.ndim
        parts = [
            f"{Status(int(self.status)).name.lower()} after {self.steps} steps",
            f"{np.count_nonzero(self.gamma)} of {blocks} blocks non-zero",
            describe_noise(self.noise),
            *([f"rho={self.rho:.4g}"] if has_rho else []),
            f"cost={self.cost:.6g}",
            f"optimality={self.optimality:.1e}",
        ]
        return f"Fit({', '.join(parts)})"


def describe_noise(noise: Array) -> str:
    """The noise of one trial, for a repr."""
    return f"noise of shape {noise.shape}" if noise.ndim else f"noise={noise:.4g}"


def fitted_prior(fit: Fit) -> Prior:
    """The prior of a fit, with nothing left to learn."""
    if fit.is_temporal:
        return Temporal(rho=fit.rho, size=fit.block_size)
    return Blocks(fit.block_size, fit.rho)


def check_fitted(
    dictionary: ArrayLike, data: Data, fit: Fit, over_time: bool = False
) -> tuple[Inputs, Array]:
    """The inputs and γ of a function that applies a fit to data.

    Unless it works ``over_time``, a `Temporal` prior gives way to that of a single snapshot.
    """
    if not isinstance(fit, Fit):
        raise ValueError(f"fit must be the result of jaxsbl.fit, not {type(fit).__name__}")
    keep_double(fit.cost)
    prior = Blocks(fit.block_size) if fit.is_temporal and not over_time else fitted_prior(fit)
    inputs = check_inputs(dictionary, data, fit.noise, prior)
    return inputs, check_gamma("fit.gamma", fit.gamma, inputs)
