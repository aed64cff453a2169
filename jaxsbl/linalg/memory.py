"""How much memory is free, and refusing a program that needs more.

The system would grant the memory, and kill the process when it came to be used. An accelerator's
allocator refuses by itself, so only programs for a CPU are checked.
"""

import ctypes
import platform
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import psutil
from jax import lax
from jax.extend.core import Jaxpr, jaxprs_in_params

# No program here needs more working memory than this many times its largest array.
LARGEST_ARRAYS = 24
# Asking the system what is free takes a millisecond, which is much of a call that needs at most
# this many bytes. JAX itself has already taken more.
_NEGLIGIBLE = 2**26

_NO_MESH = jax.sharding.AbstractMesh((), ())

_OWN_GROUPS, _ALL_GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# Linux limits a container's memory through a control group. For versions 2 and 1 of those, these
# are the controller's name, the files of the limit and of the use, and the prefix of the totals.
_GROUP_VERSIONS = [
    ("", "memory.max", "memory.current", ""),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
]


def available_memory() -> int:
    """Bytes that this process can still take, within the machine and within its container."""
    room = [psutil.virtual_memory().available]
    lines = _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else []
    own_groups = dict(line.split(":", 2)[1:] for line in lines)
    for controller, *files in _GROUP_VERSIONS:
        own = Path(own_groups.get(controller, "").lstrip("/"))
        for group in own, *own.parents:
            room += _room_in_group(_ALL_GROUPS / controller / group, *files)
    return min(room)


def _room_in_group(folder: Path, limit_file: str, use_file: str, prefix: str) -> list[int]:
    """The bytes left under a control group's limit, in a list that is empty if it has none."""
    try:
        limit, used = (int((folder / name).read_text()) for name in (limit_file, use_file))
        totals = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    except (OSError, ValueError):
        return []
    # The use includes cached files, which Linux gives up when the memory is needed.
    cached = sum(int(totals.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
    return [limit - used + cached]


def free_memory(devices: Sequence[Any]) -> int:
    """Bytes that each of some devices of this process can still take."""

    def room(device: Any) -> int:
        statistics = device.memory_stats() or {}
        if "bytes_limit" in statistics:
            return statistics["bytes_limit"] - statistics["bytes_in_use"]
        # A CPU's devices keep no count, and share the machine's memory.
        return available_memory() // len(devices)

    return min(map(room, devices))


def working_memory(program: jax.stages.Compiled) -> int:
    """Bytes that the results and the scratch space of a compiled program take on each device."""
    sizes: Any = program.memory_analysis()
    return sizes.temp_size_in_bytes + sizes.output_size_in_bytes


def return_freed_memory() -> None:
    """Give the system what this process has freed. The GNU C library keeps it unless asked."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def require_memory(size: int, subject: str) -> None:
    """Raise ``MemoryError`` if ``size`` bytes are not available."""
    if size > _NEGLIGIBLE and size > (available := available_memory()):
        raise MemoryError(
            f"{subject} needs {size / 1e9:,.1f} GB of memory, and {available / 1e9:,.1f} GB are "
            "available"
        )


def require_working_memory(program: jax.stages.Compiled) -> None:
    """Raise unless the results and the scratch space of a compiled program fit in memory."""
    if jax.default_backend() == "cpu":
        require_memory(working_memory(program), "this call")


def may_exceed_memory(largest: int) -> bool:
    """Whether a program whose largest array has this many bytes must be compiled to be checked."""
    most = LARGEST_ARRAYS * largest
    return jax.default_backend() == "cpu" and most > _NEGLIGIBLE and most > available_memory()


def require_traced_memory(function: Callable, args: Any, largest: int) -> None:
    """`require_working_memory` for ``function(args)`` under a trace, and for any ``vmap`` of it."""
    if may_exceed_memory(largest):
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args)
        with jax.core.eval_context(), jax.sharding.use_abstract_mesh(_NO_MESH):
            require_working_memory(jax.jit(function).lower(shapes).compile())

    # vmap transforms a traced program without running its Python again, except for custom rules.
    watch = jax.custom_batching.custom_vmap(lambda args: None)

    @watch.def_vmap
    def check_batch(size: int, mapped: list, args: Any) -> tuple[None, None]:
        axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(mapped))
        require_traced_memory(jax.vmap(function, axes), args, size * largest)
        return None, None

    watch(lax.stop_gradient(args))


def largest_array(jaxpr: Jaxpr) -> int:
    """Bytes in the largest array that a traced function computes."""
    sizes = [1]
    for equation in jaxpr.eqns:
        shaped = (v.aval for v in equation.outvars if isinstance(v.aval, jax.core.ShapedArray))
        sizes += [array.size * array.dtype.itemsize for array in shaped]
        sizes += map(largest_array, jaxprs_in_params(equation.params))
    return max(sizes)
