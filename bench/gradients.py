"""The time of a value and gradient beside that of the fit alone."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxsbl
from bench import problems
from bench.timing import duration, header, row, warm


def compare(name, dictionary, sets, noise):
    def loss(dictionary, sets, solver):
        fits = jax.vmap(lambda y: jaxsbl.fit(dictionary, y, noise=noise, solver=solver))(sets)
        return jnp.sum(fits.cost + jnp.sum(fits.gamma**2, axis=1))

    args = *jax.device_put((dictionary, np.array(sets))), jaxsbl.Newton()
    both = jax.jit(jax.value_and_grad(loss)).lower(*args).compile()
    times = [warm(function, *args, seconds=2) for function in (jax.jit(loss), both)]
    scratch = both.memory_analysis().temp_size_in_bytes / 2**20
    row(name, *map(duration, times), f"{times[1] / times[0]:.2f}", f"{scratch:.0f} MB")


def main():
    rng = problems.generator()
    header("problem", "fit", "with the gradient in the dictionary", "ratio", "scratch memory")
    sets = [problems.table_1(rng) for _ in range(256)]
    compare(
        "10 x 180, 256 trials", problems.line_array(10, problems.GRID), sets, problems.TABLE_1_NOISE
    )
    dictionary = problems.lead_fields(rng, 100_000)
    data, noise = problems.meg_data(rng, dictionary)
    compare("275 x 100,000", dictionary, [data], noise)


if __name__ == "__main__":
    main()
