"""`monte_carlo`."""

import os
import pickle
import signal
import threading
import time
from dataclasses import dataclass
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import jaxsbl
from jaxsbl import doa
from jaxsbl.linalg import as_accelerator, free_memory, on_accelerator

KEY = jax.random.key(0)


def study(trial, trials=2, key=KEY, **options):
    return jaxsbl.monte_carlo(trial, key, trials, progress=False, **options)


def keys(numbers, key=KEY):
    fold = jax.vmap(lambda number: jax.random.key_data(jax.random.fold_in(key, number)))
    return fold(np.array(numbers, np.uint32))


def compilations(caplog):
    return caplog.text.count("Finished XLA compilation of jit(_batch)")


def draw(key, scale):
    return {"draw": scale * jax.random.normal(key, (2,)), "key": jax.random.key_data(key)}


@pytest.mark.parametrize("batch_size", [None, 1, 7, 1000])
def test_trials_keep_their_keys_whatever_the_batch(batch_size):
    results = jaxsbl.monte_carlo(draw, KEY, 150, args=(2.0,), batch_size=batch_size, progress=False)
    expected = jax.vmap(lambda i: draw(jax.random.fold_in(KEY, i), 2.0))(np.arange(150))
    assert_array_equal(results["key"], expected["key"])
    assert_allclose(results["draw"], expected["draw"], rtol=1e-5)


def test_a_sweep_compiles_once_and_shows_progress(caplog, capsys):
    def trial(key, snr):
        return jnp.mean(jnp.abs(doa.simulate(key, doa.ula(4), 10.0, snr=snr)) ** 2)

    with jax.log_compiles():
        powers = [jaxsbl.monte_carlo(trial, KEY, 333, args=(snr,)).mean() for snr in (0.0, 10.0)]
    assert_allclose(powers, [2, 1.1], rtol=0.02)
    assert compilations(caplog) == 1
    assert "333/333" in capsys.readouterr().err


@pytest.mark.usefixtures("x64")
def test_trials_keep_the_callers_precision():
    assert (
        jaxsbl.monte_carlo(lambda _, x: x, KEY, 3, args=(0.1,), progress=False).tolist()
        == [0.1] * 3
    )


def test_ctrl_c_carries_the_finished_trials(monkeypatch):
    def press(bar, count):
        bar.n += count
        if bar.n == 30:
            raise KeyboardInterrupt

    monkeypatch.setattr("jaxsbl.trials.tqdm.update", press)
    with pytest.raises(KeyboardInterrupt) as caught:
        jaxsbl.monte_carlo(draw, KEY, 10_000, args=(1.0,), batch_size=10)
    monkeypatch.undo()
    assert caught.value.finished == 30
    expected = jaxsbl.monte_carlo(draw, KEY, 30, args=(1.0,), progress=False)
    assert_array_equal(caught.value.results["key"], expected["key"])


@pytest.mark.parametrize(
    "option",
    [
        *({"trials": x} for x in (0, 1e4, [1], range(0), range(-1, 3), range(2**32 + 1))),
        *({"key": x} for x in (1.0, "0", None, True, 2**70, [0, 1], np.zeros(2), np.arange(2))),
        {"key": jax.random.split(KEY)},
        {"batch_size": 0},
        {"args": 1.0},
    ],
)
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must"):
        study(draw, **{"args": (1.0,)} | option)


@pytest.mark.parametrize("key", [7, np.int64(7), jnp.int32(7), jax.random.PRNGKey(7)])
def test_seeds_and_raw_keys(key):
    assert_array_equal(study(jax.random.key_data, key=key), keys([0, 1], jax.random.key(7)))


def test_masked_arguments():
    assert study(lambda _, x: x.sum(), args=(np.ma.array([1.0, 2.0]),)).tolist() == [3, 3]
    with pytest.raises(ValueError, match="mask"):
        study(lambda _, x: x["a"], args=({"a": np.ma.array([1.0, 2.0], mask=[0, 1])},))


def test_a_study_inside_a_transformation_says_what_to_do():
    for nested in (
        lambda: study(lambda key: study(jax.random.normal, key=key)),
        jax.jit(lambda: study(jax.random.normal)),
        lambda: jax.grad(lambda x: study(lambda _: x).sum())(1.0),
    ):
        with pytest.raises(ValueError, match=r"use jax\.vmap"):
            nested()


def test_ranges_keep_their_keys_and_share_a_program(caplog):
    with jax.log_compiles():
        for numbers in range(9), range(9, 30), range(1, 40, 3), range(2**32 - 1, 0, -(2**29)):
            assert_array_equal(study(jax.random.key_data, numbers, batch_size=5), keys(numbers))
    assert compilations(caplog) == 1


LEVEL = 0.0


@dataclass
class Scene:
    """Unhashable, as a dataclass is."""

    gain: float
    wide: np.ndarray
    narrow: np.ndarray
    device: jax.Array

    def __call__(self, key):
        return jnp.stack([LEVEL, self.gain]) + jnp.asarray(self.wide) * self.narrow + self.device


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: x.__call__, lambda x: jax.jit(x.__call__)], ids=range(3)
)
def test_each_call_sees_current_values_and_only_one_compiles(wrap, monkeypatch, caplog):
    scene = Scene(0.0, np.zeros(2), np.zeros(2, np.float32), jnp.zeros(2))
    trial = wrap(scene)
    with jax.log_compiles():
        for value in 1.0, 2.0, 3.0:
            monkeypatch.setitem(globals(), "LEVEL", value)
            scene.gain, scene.device = 10 * value, jnp.full(2, 100 * value)
            scene.wide[:] = scene.narrow[:] = value
            expected = np.array([101, 110]) * value + value**2
            assert_array_equal(study(trial), [expected] * 2)
    assert compilations(caplog) <= 1


def test_changes_of_structure_and_inside_loops_are_seen():
    def trial(key):
        def step(x):
            return (x * factor if multiply else x + factor) + offset

        return {name: lax.fori_loop(0, 2, lambda _, x: step(x), 1.0)}

    offset = np.array(0.0)
    for name, multiply, factor, offset[...], expected in (  # noqa: B007
        ("a", True, 3.0, 0, 9),
        ("a", False, 3.0, 0, 7),
        ("a", False, 4.0, 0, 9),
        ("a", False, 4.0, 1, 11),
        ("b", False, 4.0, 1, 11),
    ):
        assert study(trial)[name].tolist() == [expected] * 2


def test_arrays_read_by_a_jit_inside_the_trial_are_seen():
    def trial(key):
        return jax.jit(lambda x: x * table)(2.0)

    for table in np.ones(2), np.arange(2.0), jnp.full(2, 3.0), jnp.full(2, 4.0):
        assert_array_equal(study(trial)[0], 2 * table)
    table = np.ones(2)
    for value in 5, 6:
        table[0] = value
        assert study(trial)[0, 0] == 2 * value


def test_an_array_changed_in_place_is_seen_while_an_exception_is_held(monkeypatch):
    table, argument = np.ones(1000), np.ones(1000)

    def trial(key, argument):
        return (argument + table)[0]

    monkeypatch.setattr("jaxsbl.trials.tqdm.update", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError) as caught:
        study(trial, args=(argument,))
    monkeypatch.undo()
    table[0], argument[0] = 10, 100
    assert study(trial, args=(argument,)).tolist() == [110, 110]
    assert caught.value.results[0] == 2


def on_host(function, x):
    return jax.pure_callback(
        function, jax.ShapeDtypeStruct((), x.dtype), x, vmap_method="sequential"
    )


@pytest.mark.usefixtures("x64")
def test_callbacks_are_not_confused():
    for value in 0.1, 0.2:
        results = study(lambda key, v=value: on_host(lambda _: v, jax.random.normal(key)))
        assert results.tolist() == [value] * 2


def test_free_memory_is_that_of_the_fullest_device():
    cards = [{"bytes_limit": 80, "bytes_in_use": used} for used in (10, 50)]
    assert free_memory([SimpleNamespace(memory_stats=card.copy) for card in cards]) == 30


@pytest.mark.parametrize(("arrays", "free", "size"), [(1, 1e9, 300), (1, 2e7, 64), (80, 2e7, 16)])
def test_an_accelerators_batch_follows_its_free_memory(monkeypatch, arrays, free, size):
    """With 80 arrays, a trial needs more than its largest suggests, as only the compiler sees."""

    def trial(key):
        number = jax.pure_callback(
            lambda x: np.full(x.shape, x.size, x.dtype),
            jax.ShapeDtypeStruct((), np.float32),
            jnp.float32(jax.random.key_data(key)[0]),
            vmap_method="expand_dims",
        )
        return [jnp.full(1000, number + offset) for offset in range(arrays)]

    monkeypatch.setattr("jaxsbl.trials.free_memory", lambda devices: free)
    with as_accelerator():
        assert_array_equal(study(trial, 300)[0], size)


@pytest.mark.skipif(on_accelerator(), reason="an accelerator has one queue")
def test_a_slow_trial_holds_up_no_other(monkeypatch):
    expected, last_has_run = study(jax.random.normal, 40), threading.Event()

    def first_waits_for_last(x):
        if x == expected[-1]:
            last_has_run.set()
        return x if x != expected[0] or last_has_run.wait(20) else x * np.nan

    monkeypatch.setattr("jaxsbl.trials._cores", lambda: 2)
    results = study(
        lambda key: on_host(first_waits_for_last, jax.random.normal(key)), 40, batch_size=1
    )
    assert_array_equal(results, expected)


def test_an_unchanged_fit_compiles_once(caplog):
    def trial(key):
        data = jax.nn.relu(jax.random.normal(key, (2, 3)))
        return jaxsbl.fit(np.eye(2), data, noise=noise, solver=jaxsbl.EM()).noise

    with jax.log_compiles():
        for noise in 0.1, 0.1, 0.2:
            assert_allclose(study(trial), noise, rtol=1e-6)
    assert compilations(caplog) == 1


def test_a_failure_keeps_the_trials_before_it_through_pickle():
    expected = study(jax.random.normal, 40, batch_size=10)

    def load(x):
        if x == expected[25]:
            raise OSError("disk full")
        return x

    with pytest.raises(jax.errors.JaxRuntimeError, match="disk full") as caught:
        study(lambda key: on_host(load, jax.random.normal(key)), 40, batch_size=10)
    for error in caught.value, jaxsbl.Interrupted(expected[:20], 20):
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), copy.finished) == (type(error), str(error), 20)
        assert_array_equal(copy.results, expected[:20])


@pytest.mark.parametrize(
    ("trial", "seen"),
    [
        (lambda _: {}["absent"], KeyError),
        (lambda _: signal.default_int_handler(signal.SIGINT, None), jaxsbl.Interrupted),
        (lambda key: bool(jax.random.bernoulli(key)), jax.errors.TracerBoolConversionError),
    ],
)
def test_a_failure_to_compile_has_no_results(trial, seen):
    with pytest.raises(seen) as caught:
        study(trial)
    error = caught.value
    for _ in range(2):
        error = pickle.loads(pickle.dumps(error))
        assert (type(error), str(error)) == (seen, str(caught.value))
        assert (error.results, error.finished) == (None, 0)


@pytest.mark.skipif(on_accelerator(), reason="an accelerator has one queue")
def test_the_next_call_does_not_wait_for_abandoned_batches():
    def spin(key, count):
        return lax.fori_loop(0, count, lambda _, x: jnp.cos(x), jax.random.normal(key, (1000,)))

    def run(count):
        start = time.perf_counter()
        study(spin, 64, args=(count,), batch_size=1)
        return time.perf_counter() - start

    run(1)
    # Each core is given a batch that takes about two seconds.
    count = int(2 * 2000 * 64 / jaxsbl.trials._cores() / run(2000))
    before = set(threading.enumerate())
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(jaxsbl.Interrupted):
        run(count)
    abandoned = [x for x in set(threading.enumerate()) - before if "Pool" in x.name]
    study(spin, args=(1,), batch_size=1)
    assert {thread.is_alive() for thread in abandoned} == {True}
    for thread in abandoned:
        thread.join()
