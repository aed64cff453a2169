"""Keeping LAPACK to one thread while a compiled program runs.

After each factorisation its workers spin, on the cores that XLA's products need.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import scipy.linalg  # noqa: F401  Loads the LAPACK that JAX calls, for threadpoolctl to find.
from threadpoolctl import ThreadpoolController

_libraries = cache(ThreadpoolController)
_limiting = threading.RLock()


@contextmanager
def single_threaded_lapack() -> Iterator[None]:
    """Limit LAPACK while the block runs, and then restore the process's own setting.

    The setting is the whole process's, so only one thread at a time changes it. A second would
    take the first one's limit for the setting to restore, and leave it in place for good.
    """
    with ExitStack() as undo:
        if _limiting.acquire(blocking=False):
            undo.callback(_limiting.release)
            undo.enter_context(_libraries().limit(limits=1, user_api="blas"))
        yield
