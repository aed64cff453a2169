"""Which device a program is written for.

A CPU and an accelerator run the same solvers, but want them arranged differently. A CPU tests a
loop or a branch for free and likes tiles that stay in its cache. An accelerator waits for the host
at every such test, and likes few large kernels.
"""

import os
from contextlib import AbstractContextManager

import jax

# JAX makes these settings part of the key of all its caches, so no trace made under one value is
# reused under the other.
_switch = jax.make_user_context(os.environ.get("JAXSBL_AS_ACCELERATOR") == "1" or None)
_for_batch = jax.make_user_context(False)


def as_accelerator(enabled: bool = True) -> AbstractContextManager:
    """Within this context, and in this thread, build an accelerator's programs even on a CPU.

    That is slower there. It serves to test those programs, and to export them from a host that has
    no accelerator. Setting ``JAXSBL_AS_ACCELERATOR=1`` before the import makes it the default.
    With ``enabled=False``, build a CPU's programs even on an accelerator.

    Examples
    --------
    >>> from jaxsbl.linalg import as_accelerator, on_accelerator
    >>> with as_accelerator():
    ...     on_accelerator()
    True
    """
    return _switch(bool(enabled))


def on_accelerator() -> bool:
    """Whether the program that is being traced is for an accelerator."""
    return _switch.value if is_switched() else jax.default_backend() != "cpu"


def is_switched() -> bool:
    """Whether `as_accelerator` has decided that, and not JAX's default backend."""
    return _switch.value is not None


def tracing_for_batch() -> AbstractContextManager:
    """The context in which `lockstep` traces one member of a batch."""
    return _for_batch(True)


def is_for_batch() -> bool:
    """Whether what is being traced is a solver, which an accelerator will run on a whole batch."""
    return _for_batch.value
