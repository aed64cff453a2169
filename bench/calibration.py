"""Self-calibration of a line array with unknown gain and phase errors, by `learn`."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxsbl
from bench.problems import generator
from jaxsbl import doa

POSITIONS, GRID, SNR, SCENES = doa.ula(12), np.linspace(-70, 70, 561), 28.0, 16

# A common gain or phase only rescales the sources, and a phase that grows along the array shifts
# the sine of every direction. No data can reveal either, so both are fixed at zero.
TRENDS = np.linalg.qr(np.vander(np.arange(12.0), 2))[0]


def gains(params):
    phase = params["phase"] - TRENDS @ (TRENDS.T @ params["phase"])
    return jnp.exp(params["log_gain"] - params["log_gain"].mean() + 1j * phase)


def dictionary(params):
    return gains(params)[:, None] * doa.steering(POSITIONS, GRID)


def scenes(rng, errors):
    """Snapshots of three sources in each of several scenes, and their directions."""
    angles = np.array([-40, 0, 40]) + rng.uniform(-12, 12, (SCENES, 3))
    keys = jax.random.split(jax.random.key(rng.integers(2**31)), SCENES)
    clean = jax.vmap(lambda k, a: doa.simulate(k, POSITIONS, a, snr=np.inf))(keys, angles)
    noise = rng.standard_normal((*clean.shape, 2)) @ [1, 1j] * np.sqrt(1.5 / 10 ** (SNR / 10))
    return gains(errors)[:, None] * clean + noise, angles


@jax.jit
def direction_error(params, data, angles):
    def errors(data, angles):
        corrected = data / gains(params)[:, None]
        return doa.angular_error(doa.locate(corrected, POSITIONS, sources=3).azimuth, angles)

    return jnp.sqrt(jnp.mean(jax.vmap(errors)(data, angles) ** 2))


def direction_errors(seed, progress=True):
    """The RMS error in degrees on new scenes, with the true, nominal and learned gains."""
    rng = generator(seed)
    true = {"log_gain": rng.normal(0, 0.1, 12), "phase": rng.normal(0, np.radians(10), 12)}
    nominal = jax.tree.map(np.zeros_like, true)
    training, held_out = scenes(rng, true)[0], scenes(rng, true)
    options = {"noise": 3 / 10 ** (SNR / 10), "steps": 10, "progress": progress}
    learned = jaxsbl.learn(dictionary, nominal, training, batched=True, **options)
    return [float(direction_error(params, *held_out)) for params in (true, nominal, learned.params)]


if __name__ == "__main__":
    for seed in range(5):
        print(
            "true {:.3f}, nominal {:.3f}, learned {:.3f} degrees".format(
                *direction_errors(seed, False)
            )
        )
