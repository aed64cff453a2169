"""Arrays and channels that MNE's objects can hold, but that source imaging cannot use."""

import warnings

import numpy as np


def plain_array(values: np.ndarray, name: str) -> np.ndarray:
    """``values`` as a real array, if that loses neither a mask nor an imaginary part."""
    if np.ma.is_masked(values):
        raise ValueError(
            f"{name} has masked values: fill them in, or use MNE's own ways to leave data out, "
            'which are info["bads"], BAD annotations and dropped epochs'
        )
    if np.iscomplexobj(values):
        raise ValueError(
            f"{name} is complex, but must be real: for an analytic signal, pass the data from "
            "before apply_hilbert, and call apply_hilbert on a signed or vector estimate instead"
        )
    return np.asarray(values)


def warn_of_set_aside(names: list[str], is_set_aside: np.ndarray, stacklevel: int) -> None:
    if is_set_aside.any():
        warnings.warn(
            "these channels are flat or contradict the rest, and are set aside: "
            f"{', '.join(np.array(names)[is_set_aside])}. "
            'To leave them out without this warning, add them to info["bads"]',
            stacklevel=stacklevel + 1,
        )
