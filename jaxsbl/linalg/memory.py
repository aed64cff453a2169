"""How much memory a traced function needs, and refusing what the machine does not have."""

import jax
import psutil
from jax.extend.core import Jaxpr, jaxprs_in_params


def largest_array(jaxpr: Jaxpr) -> int:
    """Bytes in the largest array that a traced function computes."""
    sizes = [1]
    for equation in jaxpr.eqns:
        shaped = (v.aval for v in equation.outvars if isinstance(v.aval, jax.core.ShapedArray))
        sizes += [array.size * array.dtype.itemsize for array in shaped]
        sizes += map(largest_array, jaxprs_in_params(equation.params))
    return max(sizes)


def require_memory(size: int, subject: str) -> None:
    """Raise for more bytes than the hosts have. The system may grant them, and kill us later."""
    total = psutil.virtual_memory().total * jax.process_count()
    if size > total:
        raise MemoryError(
            f"{subject} needs {size / 1e9:,.1f} GB, and there are {total / 1e9:,.1f} GB of memory"
        )
