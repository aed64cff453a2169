"""Timing and printing, shared by the benchmarks."""

import time

import jax
import numpy as np


def timed(function, *args, **options):
    """The result of one call, and its wall time in seconds."""
    start = time.perf_counter()
    result = jax.block_until_ready(function(*args, **options))
    return result, time.perf_counter() - start


def warm(function, *args, seconds=1.0, **options):
    """The median time of the calls that fit in ``seconds``, after one that is not counted."""
    timed(function, *args, **options)
    times = [timed(function, *args, **options)[1]]
    while sum(times) < seconds:
        times.append(timed(function, *args, **options)[1])
    return float(np.median(times))


def duration(seconds):
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def header(*columns):
    """Start a Markdown table."""
    device = jax.devices()[0]
    print(f"\nJAX {jax.__version__} on {device.device_kind}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
