"""Learning through the estimator: the two examples, and `learn` itself."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxsbl
from bench import calibration, unrolled
from bench.problems import gaussian
from jaxsbl import Status


def test_self_calibration_restores_the_accuracy():
    true, nominal, learned = calibration.direction_errors(seed=0, progress=False)
    assert nominal > 5 * true
    assert learned < 2 * true


def test_a_trained_unrolled_solver_beats_the_rules_it_generalises():
    errors = unrolled.held_out_errors(updates=60)
    trained = errors.pop("trained")
    assert trained < min(errors.values()) - 0.5


def with_atom(params):
    return jnp.column_stack([params["atom"] / jnp.linalg.norm(params["atom"]), jnp.eye(4)[0]])


def test_a_complex_atom_is_learned_by_any_optimiser_and_bad_sets_are_masked(rng, capsys):
    atom = gaussian(rng, 4, True)
    data = atom[:, None] * gaussian(rng, (3, 1, 50), True) + 0.1 * gaussian(rng, (3, 4, 50), True)
    data[1, 0, 0] = np.nan
    start, adam = (
        {"atom": atom + gaussian(rng, 4, True)},
        optax.adam(optax.cosine_decay_schedule(0.1, 150)),
    )
    with pytest.warns(jaxsbl.ConvergenceWarning, match="1 of the last 3"):
        learned = jaxsbl.learn(
            with_atom, start, data, optimizer=adam, steps=150, batched=True, noise=0.01
        )
    assert abs(np.vdot(with_atom(learned.params)[:, 0], atom)) > 0.999 * np.linalg.norm(atom)
    assert learned.fit.status.tolist() == [0, Status.BAD_DATA, 0]
    assert learned.masked.tolist() == [1] * 151
    assert_allclose(learned.costs[-1], np.nanmean(learned.fit.cost), rtol=1e-6)
    assert "151/151" in capsys.readouterr().err

    with pytest.raises(ValueError, match="noise"):
        jaxsbl.learn(with_atom, start, data[[0, 0, 2]], optimizer=adam, batched=True, noise=-1.0)


def test_one_data_set_gives_one_fit(rng):
    data = gaussian(rng, (4, 1)) * gaussian(rng, 50) + 0.1 * gaussian(rng, (4, 50))
    learned = jaxsbl.learn(
        with_atom, {"atom": np.ones(4)}, data, steps=20, noise=0.01, progress=False
    )
    principal = np.linalg.svd(data)[0][:, 0]
    assert learned.fit.gamma.shape == (2,)
    assert abs(jax.device_get(with_atom(learned.params))[:, 0] @ principal) > 0.999
