"""One table for the device that JAX finds: agreement with the CPU, first call, warm time, memory.

Without an accelerator, the CPU runs an accelerator's programs on smaller problems.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxsbl
from bench import problems
from bench.timing import duration, header, row, timed, warm
from jaxsbl import doa
from jaxsbl.linalg import COMPILER_OPTIONS, as_accelerator, working_memory

# No job starts after this many seconds, which leaves the last one time to end within ten minutes.
LAST_START = 360
# The CPU repeats this many trials of a batch.
CHECKED = 32
# Single precision and the solver's tolerance leave differences well below these.
COST, DEGREES, GRADIENT = 1e-3, 1e-2, 5e-2


class Job(NamedTuple):
    name: str
    function: Callable
    """Of the shared array and of one trial's data. It gives what is compared, and a status."""
    shared: np.ndarray
    data: np.ndarray
    """With a leading axis of trials."""
    compared: str = "cost"
    tolerance: float = COST


def cost_with(**options):
    """The cost for each sensor, which near-equal minima share although their γ differ."""

    def function(dictionary, data):
        fit = jaxsbl.fit(dictionary, data, **options)
        return fit.cost / len(dictionary), fit.status

    return function


def scenes(trials):
    rng = problems.generator()
    return np.array([problems.table_1(rng) for _ in range(trials)], np.complex64)


def steering():
    return problems.line_array(10, problems.GRID).astype(np.complex64)


def line_array(trials, noise):
    name = f"10 x 180, noise {'unknown' if noise is None else 'given'}"
    return Job(name, cost_with(noise=noise), steering(), scenes(trials))


def locating(trials):
    def function(_, data):
        found = doa.locate(data, doa.ula(10))
        return jnp.nan_to_num(found.azimuth), found.status

    return Job("locate, 10 on a line", function, np.zeros(()), scenes(trials), "degrees", DEGREES)


def gradients(trials):
    cost = cost_with(noise=problems.TABLE_1_NOISE)

    def function(dictionary, data):
        gradient, status = jax.grad(cost, argnums=1, has_aux=True)(dictionary, data)
        return gradient / jnp.abs(gradient).max(), status

    return Job("10 x 180, gradient", function, steering(), scenes(trials), "relative", GRADIENT)


def kernel(trials, samples):
    points = np.linspace(-10, 10, samples)
    dictionary = problems.gaussian_kernel(points[:, None], 3.0)
    data = np.sinc(points / np.pi) + 0.1 * problems.gaussian(
        problems.generator(), (trials, samples)
    )
    arrays = dictionary.astype(np.float32), data.astype(np.float32)
    return Job(f"kernel regression, {samples} x {samples}", cost_with(), *arrays)


def meg(atoms):
    """Lead fields of magnetometers spread evenly over a hemisphere, which need no sensor file."""
    rng, heights = problems.generator(), (np.arange(275) + 0.5) / 275
    rim = np.sqrt(1 - heights**2) * np.exp(1j * np.pi * (3 - 5**0.5) * np.arange(275))
    normals = np.column_stack([rim.real, rim.imag, heights])
    outward, moments = problems.gaussian(rng, (2, atoms, 3))
    outward[:, 2] = np.abs(outward[:, 2])
    radii = np.cbrt(rng.uniform(0.02**3, 0.08**3, (atoms, 1)))
    places = radii * outward / np.linalg.norm(outward, axis=1, keepdims=True)
    fields = np.array([problems.sarvas(0.11 * x, x, places, moments) for x in normals])
    dictionary = (fields / np.linalg.norm(fields, axis=0)).astype(np.float32)
    data, noise = problems.meg_data(rng, dictionary)
    function = cost_with(noise=float(noise))
    return Job(f"MEG, 275 x {atoms:,}", function, dictionary, data[None].astype(np.float32))


def program(job):
    """A new jitted function of the whole batch, so that its first call traces and compiles."""
    return jax.jit(jax.vmap(lambda shared, data: job.function(shared, data), (None, 0)))


def measure(job):
    """Print the job's row, and return whether it converged and agreed with the CPU."""
    arguments = jax.device_put((job.shared, job.data))
    with as_accelerator():
        compiled, compiling = timed(
            lambda: program(job).lower(*arguments).compile(COMPILER_OPTIONS)
        )
    (values, statuses), running = timed(compiled, *arguments)
    seconds = warm(compiled, *arguments)
    memory = working_memory(compiled) + sum(array.nbytes for array in arguments)

    with as_accelerator(False), jax.default_device(jax.devices("cpu")[0]):
        checked = job.shared, job.data[:CHECKED]
        expected = np.asarray(program(job).lower(*checked).compile(COMPILER_OPTIONS)(*checked)[0])
    difference = np.abs(np.asarray(values)[:CHECKED] - expected).max()
    failures = np.count_nonzero(statuses)
    is_right = difference <= job.tolerance and not failures
    row(
        job.name,
        f"{len(job.data):,}",
        f"{'yes' if is_right else 'NO'}: {difference:.0e} ({job.compared})",
        failures,
        duration(compiling + running),
        duration(seconds),
        f"{len(job.data) / seconds:,.0f}",
        f"{memory / 2**20:,.0f} MB",
    )
    return is_right


def main():
    start, has_accelerator = time.monotonic(), jax.default_backend() != "cpu"
    trials, atoms, regressions = (16_384, 100_000, 256) if has_accelerator else (256, 10_000, 8)
    jobs = {
        "noise given": partial(line_array, trials, problems.TABLE_1_NOISE),
        "MEG": partial(meg, atoms),
        "noise unknown": partial(line_array, trials, None),
        "locate": partial(locating, trials),
        "kernel regression": partial(kernel, regressions, 400),
        "gradient": partial(gradients, trials // 4),
    }
    if not has_accelerator:
        print(
            "JAX finds no accelerator, so the CPU runs an accelerator's programs on smaller "
            "problems.\nThe times say nothing of a GPU's, and are worse than the CPU's own."
        )
    columns = "trials", "agrees with the CPU", "unconverged", "first call", "warm", "trials/s"
    header("job", *columns, "memory")
    passed = []
    for name, make in jobs.items():
        if time.monotonic() - start < LAST_START:
            passed.append(measure(make()))
        else:
            row(name, "", "skipped for lack of time", *[""] * 5)
    raise SystemExit(not all(passed))


if __name__ == "__main__":
    main()
