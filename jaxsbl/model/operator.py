"""A dictionary that is given as a linear function."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsbl.model.capturing import Captured, capture


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True)
class Operator:
    """A dictionary Φ that is applied and never stored, for `fit`, `posterior` and `learn`.

    Parameters
    ----------
    function
        A linear JAX function from amplitudes of shape (atoms,) to data of shape (sensors,), real or
        complex. JAX derives its adjoint. The arrays that it closes over, or holds as a pytree, are
        read at every call. They can be differentiated, and new values compile nothing.
    atoms
        The number of amplitudes.

    Examples
    --------
    >>> import jax.numpy as jnp, numpy as np, jaxsbl
    >>> steps = jaxsbl.Operator(jnp.cumsum, 50)
    >>> fit = jaxsbl.fit(steps, 2.0 * (np.arange(50) >= 20), noise=0.01)
    >>> np.flatnonzero(fit.gamma).tolist()
    [20]
    """

    function: Callable
    atoms: int

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise ValueError(f"function must be callable, not {type(self.function).__name__}")
        if not isinstance(self.atoms, Integral) or self.atoms < 1:
            raise ValueError(f"atoms must be a positive integer, not {self.atoms!r}")

    def tree_flatten(self) -> tuple[tuple, int]:
        # Passing an operator to a jitted function must not hide the arrays of a plain closure.
        is_tree = isinstance(self.function, Captured) or _holds_only_arrays(self.function)
        return (self.function if is_tree else self.captured(),), int(self.atoms)

    @classmethod
    def tree_unflatten(cls, atoms: int, leaves: tuple) -> "Operator":
        # JAX puts placeholders in the leaves, which the checks above would refuse.
        operator = object.__new__(cls)
        vars(operator).update(function=leaves[0], atoms=atoms)
        return operator

    def captured(self) -> Captured:
        """The function with the values that it reads now, on complex input if that is of use."""
        if isinstance(self.function, Captured):
            return self.function
        try:
            real = self._captured_on(float)
        except (TypeError, ValueError, IndexError) as error:
            raise ValueError(
                f"the function of an Operator failed on a JAX vector of {self.atoms} atoms: {error}"
            ) from error
        if real.output.dtype.kind != "c":
            return real
        try:
            with warnings.catch_warnings(action="error", category=np.exceptions.ComplexWarning):
                return self._captured_on(complex)
        except (TypeError, ValueError, np.exceptions.ComplexWarning):
            # A function such as rfft takes only real input, and is then applied to each part.
            return real

    def _captured_on(self, kind: type) -> Captured:
        amplitudes = jax.ShapeDtypeStruct((int(self.atoms),), jnp.result_type(kind))
        # A GPU would otherwise round the factors of a product or a convolution to 10 bits.
        with jax.default_matmul_precision("highest"):
            function, output = capture(self.function, amplitudes)
        if len(getattr(output, "shape", ())) != 1 or not output.size:
            shapes = jax.tree.map(lambda x: x.shape, output)
            raise ValueError(
                f"the function of an Operator must give one vector, but its shape is {shapes}"
            )
        return function


def _holds_only_arrays(function: Any) -> bool:
    """Whether it is a pytree that JAX can pass as it is. A plain function is its own leaf."""
    leaves = jax.tree.leaves(function)
    return bool(leaves) and not any(callable(leaf) or isinstance(leaf, str) for leaf in leaves)
