"""Every product, factorisation and solve. Leading axes are batch axes throughout."""

from jaxsbl.linalg.batching import sequential_on_cpu, single_threaded_lapack
from jaxsbl.linalg.compiling import COMPILER_OPTIONS, entry_point, is_traced
from jaxsbl.linalg.lapack import cholesky_solve, eigh, principal_axes, solve_positive
from jaxsbl.linalg.memory import largest_array, require_memory
from jaxsbl.linalg.products import (
    abs2,
    adjoint,
    column_sums,
    diagonal,
    epsilon,
    gram,
    identity_like,
    inner,
    matmul,
    matvec,
    safe_divide,
    safe_sqrt,
    select,
)
from jaxsbl.linalg.roots import (
    Spectrum,
    Whitener,
    cholesky_whitener,
    compress,
    correlation_spectrum,
    follow_root,
    follow_whitener,
    invert_positive,
    pseudo_inverse,
    tail_projector,
)
from jaxsbl.linalg.sharding import is_sharded, shard_automatically

__all__ = [
    "COMPILER_OPTIONS",
    "Spectrum",
    "Whitener",
    "abs2",
    "adjoint",
    "cholesky_solve",
    "cholesky_whitener",
    "column_sums",
    "compress",
    "correlation_spectrum",
    "diagonal",
    "eigh",
    "entry_point",
    "epsilon",
    "follow_root",
    "follow_whitener",
    "gram",
    "identity_like",
    "inner",
    "invert_positive",
    "is_sharded",
    "is_traced",
    "largest_array",
    "matmul",
    "matvec",
    "principal_axes",
    "pseudo_inverse",
    "require_memory",
    "safe_divide",
    "safe_sqrt",
    "select",
    "sequential_on_cpu",
    "shard_automatically",
    "single_threaded_lapack",
    "solve_positive",
    "tail_projector",
]
