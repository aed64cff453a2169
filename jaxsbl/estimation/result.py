"""The result of a fit."""

from dataclasses import dataclass, field

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsbl.linalg import is_traced
from jaxsbl.model.inputs import Data, Inputs, check_gamma, check_inputs
from jaxsbl.model.priors import Blocks
from jaxsbl.model.status import Status


@jax.tree_util.register_dataclass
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
        The correlation within blocks, given or learned.
    cost
        log|Σ| + tr(Σ⁻¹ S), summed over bins.
    optimality
        The distance from a stationary point over every block, or over those that pruning kept.
    steps
        Steps that the solver took.
    status
        A `Status` code.
    block_size, snapshots
        Of the problem that was fitted.
    """

    gamma: Array
    noise: Array
    rho: Array
    cost: Array
    optimality: Array
    steps: Array
    status: Array
    block_size: int = field(metadata={"static": True})
    snapshots: float = field(metadata={"static": True})

    @property
    def converged(self) -> Array:
        """Whether the inputs were valid and the optimality met the solver's tolerance."""
        return self.status == int(Status.CONVERGED)

    def __repr__(self) -> str:
        concrete = isinstance(self.status, Array | np.ndarray | np.generic)
        if not concrete or is_traced(self):
            return f"Fit(gamma={self.gamma!r}, ...)"
        blocks = self.gamma.shape[-1]
        if self.status.ndim:
            converged = np.count_nonzero(self.converged)
            return f"Fit({converged} of {self.status.size} trials converged, {blocks} blocks each)"
        parts = [
            f"{Status(int(self.status)).name.lower()} after {self.steps} steps",
            f"{np.count_nonzero(self.gamma)} of {blocks} blocks non-zero",
            f"noise of shape {self.noise.shape}" if self.noise.ndim else f"noise={self.noise:.4g}",
            *([f"rho={self.rho:.4g}"] if self.block_size > 1 else []),
            f"cost={self.cost:.6g}",
            f"optimality={self.optimality:.1e}",
        ]
        return f"Fit({', '.join(parts)})"


def check_fitted(dictionary: ArrayLike, data: Data, fit: Fit) -> tuple[Inputs, Array]:
    """The inputs and γ of a function that applies a fit to data."""
    if not isinstance(fit, Fit):
        raise ValueError(f"fit must be the result of jaxsbl.fit, not {type(fit).__name__}")
    inputs = check_inputs(dictionary, data, fit.noise, Blocks(fit.block_size, fit.rho))
    return inputs, check_gamma("fit.gamma", fit.gamma, inputs)
