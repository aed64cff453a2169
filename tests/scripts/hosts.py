"""One of two processes that share a Monte Carlo study over loopback."""

import sys

import jax
import numpy as np

import jaxsbl


def trial(key):
    data = jaxsbl.doa.simulate(key, jaxsbl.doa.ula(4), 20.0, snapshots=10)
    dictionary = jaxsbl.doa.steering(jaxsbl.doa.ula(4), np.arange(-80, 81, 20))
    return jaxsbl.fit(dictionary, data, noise=0.1).gamma


if __name__ == "__main__":
    address = f"127.0.0.1:{sys.argv[1]}"
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(sys.argv[2]),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    key, mesh = jax.random.key(0), jax.make_mesh((2,), ("hosts",))
    shared = jaxsbl.monte_carlo(trial, key, 21, batch_size=8, mesh=mesh, progress=False)
    alone = [trial(jax.random.fold_in(key, number)) for number in range(21)]
    np.testing.assert_allclose(shared, alone, atol=1e-3)
    # The hosts have different amounts of memory free, and must still agree on the size of a batch.
    jaxsbl.trials.free_memory = lambda devices: 10 ** (4 + 5 * jax.process_index())
    draws = jaxsbl.monte_carlo(jax.random.normal, key, 300, mesh=mesh, progress=False)
    np.testing.assert_allclose(draws[-1], jax.random.normal(jax.random.fold_in(key, 299)), 1e-6)
    jax.distributed.shutdown()
    print("passed")
