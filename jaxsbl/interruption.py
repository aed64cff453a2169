"""Keeping the finished work of a study that an exception ends."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any


class Interrupted(KeyboardInterrupt):
    """Ctrl-C in `monte_carlo` or `learn`.

    ``results`` holds the first ``finished`` trials or steps. Any other exception that ends those
    functions keeps its type, and gains the same two attributes.
    """

    def __init__(self, results: Any, finished: int) -> None:
        super().__init__(f"{finished} trials or steps had finished: see this exception's .results")
        self.results, self.finished = results, finished
        _keep_through_pickle(self)


@contextmanager
def keeping(so_far: Callable[[], tuple[Any, int]]) -> Iterator[None]:
    """Give any exception from the block the ``results`` and ``finished`` from ``so_far``."""
    try:
        yield
    except BaseException as error:
        results, finished = so_far()
        if type(error) is KeyboardInterrupt:
            raise Interrupted(results, finished) from None
        vars(error).update(results=results, finished=finished)
        _keep_through_pickle(error)
        raise


def _keep_through_pickle(error: BaseException) -> None:
    """Make an exception reach another process with its attributes, if it would not.

    Pickle calls an exception's constructor with its message. That fails for a constructor that
    takes anything else, as those of `Interrupted` and of JAX's tracing errors do.
    """
    vars(error).pop("__reduce_ex__", None)
    with suppress(Exception):
        # A copy is made in the same way as a pickle.
        if hasattr(copy.copy(error), "results"):
            return
    recipe = _rebuild, (type(error), error.args, dict(vars(error)))
    vars(error)["__reduce_ex__"] = lambda protocol: recipe


def _rebuild(kind: type[BaseException], args: tuple, attributes: dict) -> BaseException:
    """An exception made without its constructor."""
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    _keep_through_pickle(error)
    return error
