"""A solver of six steps, each with a trained exponent and floor, beside the classical rules."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bench.problems import gaussian, generator
from jaxsbl import EM, Convex, MacKay

STEPS, SENSORS, ATOMS, ACTIVE, SNAPSHOTS, NOISE = 6, 12, 40, 4, 3, 0.01
DICTIONARY = gaussian(generator(), (SENSORS, ATOMS)) / np.sqrt(SENSORS)
UNTRAINED = {"exponent": np.ones(STEPS), "log_floor": np.full(STEPS, -8.0)}


def draw(rng, trials):
    """Data, and the power of each atom in it."""
    support = rng.permuted(np.tile(np.arange(ATOMS) < ACTIVE, (trials, 1)), axis=1)
    sources = support[..., None] * gaussian(rng, (trials, ATOMS, SNAPSHOTS))
    data = DICTIONARY @ sources + np.sqrt(NOISE) * gaussian(rng, (trials, SENSORS, SNAPSHOTS))
    return data, np.mean(sources**2, axis=-1)


def unroll(solver, params, data):
    """γ after steps that each raise the solver's factor on γ to a power, and add a floor."""

    def step(state, layer):
        log_factor = jnp.log(solver.step(state).gamma / state.gamma)
        gamma = state.gamma * jnp.exp(layer["exponent"] * log_factor)
        return state.replace(gamma=gamma + jnp.exp(layer["log_floor"]) * gamma.mean()), None

    return jax.lax.scan(step, solver.init(DICTIONARY, data, NOISE), params)[0].gamma


@jax.jit
def error(params, solver, data, powers):
    """Of the amplitudes √γ, in dB."""
    gamma = jax.vmap(unroll, (None, None, 0))(solver, params, data)
    return 10 * jnp.log10(jnp.sum((jnp.sqrt(gamma) - jnp.sqrt(powers)) ** 2) / powers.sum())


def held_out_errors(updates=300):
    rng, optimizer = (
        generator(1),
        optax.adam(optax.cosine_decay_schedule(0.15, updates)),
    )

    @jax.jit
    def update(params, state, batch):
        changes, state = optimizer.update(jax.grad(error)(params, MacKay(), *batch), state)
        return optax.apply_updates(params, changes), state

    params, state = UNTRAINED, optimizer.init(UNTRAINED)
    for _ in range(updates):
        params, state = update(params, state, draw(rng, 64))

    held_out, plain = draw(rng, 1000), UNTRAINED | {"log_floor": np.full(STEPS, -np.inf)}
    entries = {type(solver).__name__: (plain, solver) for solver in (EM(), MacKay(), Convex())}
    entries |= {"untrained": (UNTRAINED, MacKay()), "trained": (params, MacKay())}
    return {name: float(error(*entry, *held_out)) for name, entry in entries.items()}


if __name__ == "__main__":
    for name, value in held_out_errors().items():
        print(f"{name}: {value:.2f} dB")
