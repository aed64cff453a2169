"""The jobs of `bench.breadth`: each builder gives a call, its arguments, and a peer."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.linear_model import ARDRegression

import jaxsbl
from bench import baselines, problems
from jaxsbl import Blocks, ImpulsiveNoise, ScaledNoise, doa
from jaxsbl.regression import RVR
from tests import reference


class Case(NamedTuple):
    """``ours`` and ``peer`` take the arguments. ``judge`` scores a result, lower being better."""

    ours: Callable
    args: tuple
    peer: Callable | None = None
    peer_name: str = ""
    judge: Callable | None = None
    transforms: bool = False
    peer_compiles: bool = False
    """Whether the peer is jaxsbl too, so that its first call says nothing of its speed."""


def single(*arrays):
    return tuple(np.asarray(x, np.complex64 if np.iscomplexobj(x) else np.float32) for x in arrays)


def error_from(truth):
    """A judge that gives the relative error."""
    return lambda estimate: np.linalg.norm(estimate - truth) / np.linalg.norm(truth)


def fitting(*shape, complex_=False, snr=15, transforms=False, **options):
    dictionary, data, noise = problems.sparse(problems.generator(), *shape, snr, complex_)
    size = options["prior"].size if "prior" in options else 1
    options = {"noise": noise} | options
    return Case(
        lambda a, y: jaxsbl.fit(a, y, **options).gamma,
        single(dictionary, data),
        lambda a, y: baselines.mackay(a, y, noise, size),
        "NumPy MacKay",
        None
        if options.keys() & {"prune"} or options["noise"] is None
        else lambda gamma: reference.cost(dictionary, data, gamma, noise, size),
        transforms,
    )


def classical(solver, dictionary, data, noise, size=1, rho=0.0):
    """Beside as many steps of the same algorithm in NumPy, which reach the same cost."""
    options = {"noise": noise, "prior": Blocks(size, rho), "solver": solver}
    steps = int(jaxsbl.fit(dictionary, data, **options).steps)
    jax.clear_caches()
    name, (folded,) = type(solver).__name__, single(reference.fold(dictionary, size, rho))

    def peer(dictionary, data):
        if name in baselines.RULES:
            return baselines.iterate(name, folded, data, noise, size, steps)
        return baselines.split_em(dictionary, data, noise, size, rho, steps)

    return Case(
        lambda a, y: jaxsbl.fit(a, y, **options).gamma,
        single(dictionary, data),
        peer,
        f"NumPy {name}",
        lambda gamma: reference.cost(dictionary, data, gamma, noise, size, rho),
    )


def on_atoms(solver):
    return classical(solver, *problems.sparse(problems.generator(), 14, 90, 3, 25, 15, True))


def on_blocks(solver, rho):
    return classical(solver, *problems.slides(problems.generator())[:3], 8, rho)


def applying(function, baseline, sensors, atoms):
    """A function of a dictionary, data and a fit."""
    dictionary, data, noise = problems.sparse(
        problems.generator(), sensors, atoms, 4, 2 * sensors, 10
    )
    fit = jaxsbl.fit(dictionary, data, noise=noise)
    gamma = np.asarray(fit.gamma)
    return Case(
        lambda a, y: function(a, y, fit),
        single(dictionary, data),
        lambda a, y: baseline(a, y, gamma, float(noise)),
        "NumPy",
        transforms=atoms < 1000,
    )


def regression(features, targets, truth, peer, peer_name):
    def ours(features, targets):
        return features @ jaxsbl.posterior(features, targets, jaxsbl.fit(features, targets)).mean

    return Case(ours, (features, targets), peer, peer_name, error_from(truth), len(targets) == 400)


def ard(samples, count, relevant):
    rng = problems.generator()
    features = problems.gaussian(rng, (samples, count))
    truth = features[:, :relevant] @ problems.gaussian(rng, relevant)

    def peer(features, targets):
        return ARDRegression(fit_intercept=False).fit(features, targets).predict(features)

    return regression(features, problems.add_noise(rng, truth, 20)[0], truth, peer, "ARDRegression")


def kernel(points, width, function, deviation):
    import fastrvm

    truth, features = function(points), problems.gaussian_kernel(points, width)
    targets = truth + deviation * problems.gaussian(problems.generator(), len(points))

    def peer(_, targets):
        return fastrvm.RVR(gamma=width**-2).fit(points, targets).predict(points)

    return regression(features, targets, truth, peer, "fastrvm")


def sinc():
    return kernel(np.linspace(-10, 10, 400)[:, None], 3.0, lambda x: np.sinc(x[:, 0] / np.pi), 0.1)


def ripples():
    points = problems.generator(1).uniform(-3, 3, (1500, 2))
    return kernel(points, 1.0, lambda x: np.cos(2 * np.linalg.norm(x, axis=1)), 0.2)


def estimator(samples, features, kernel):
    """`RVR` with an intercept, judged on as many samples again that it has not seen."""
    rng = problems.generator()
    points = rng.uniform(-2, 2, (2 * samples, features))
    if kernel:
        import fastrvm

        truth = 3 + np.sin(2 * points[:, 0]) * points[:, 1]
        name, models = "fastrvm", (RVR(gamma=0.5), fastrvm.RVR(gamma=0.5, fit_intercept=True))
    else:
        truth = 3 + points[:, :9] @ problems.gaussian(rng, 9)
        name, models = "ARDRegression", (RVR(kernel=None), ARDRegression())
    targets = truth[:samples] + 0.15 * problems.gaussian(rng, samples)
    ours, peer = (lambda x, y, m=model: m.fit(x, y).predict(points[samples:]) for model in models)
    return Case(ours, (points[:samples], targets), peer, name, error_from(truth[samples:]))


def beside_a_fit(dictionary, data, signal, options, peer_name, peer_options, transforms=False):
    """Two fits that differ in their options, each judged by the error of its posterior mean."""
    args = single(dictionary, data)
    ours, peer = (lambda a, y, x=x: jaxsbl.fit(a, y, **x) for x in (options, peer_options))

    def judge(fit):
        return error_from(signal)(jaxsbl.posterior(*args, fit).mean)

    return Case(ours, args, peer, peer_name, judge, transforms, peer_compiles=True)


def structured(prior, dictionary, data, noise, signal, *_, is_told=True, transforms=False):
    plain = {"noise": noise if is_told else None}
    options = plain | {"prior": prior}
    return beside_a_fit(dictionary, data, signal, options, "the plain prior", plain, transforms)


def noisy(model, sensors, atoms, active, snapshots, transforms=False):
    """Noise that differs between sensors, or else has outliers, beside a fit of white noise."""
    rng = problems.generator()
    dictionary, clean, variance, signal = problems.with_support(
        rng, sensors, atoms, active, snapshots, 15
    )
    shape = problems.sensor_levels(rng, sensors)
    errors = problems.gaussian(rng, clean.shape)
    errors *= (
        problems.impulses(rng, clean.shape) if model is ImpulsiveNoise else shape[:, None] ** 0.5
    )
    options = {"noise": ScaledNoise(shape) if model is ScaledNoise else model()}
    data = clean + variance**0.5 * errors
    return beside_a_fit(dictionary, data, signal, options, "white noise", {}, transforms)


def continued(sensors, atoms, active, snapshots, is_told):
    """From a fit of data that has since changed by a tenth of its noise, beside a fresh fit."""
    rng = problems.generator()
    dictionary, clean, variance, signal = problems.with_support(
        rng, sensors, atoms, active, snapshots, 20
    )
    before = clean + variance**0.5 * problems.gaussian(rng, clean.shape)
    after = before + 0.1 * variance**0.5 * problems.gaussian(rng, clean.shape)
    fresh = {"noise": variance if is_told else None}
    options = fresh | {"init": jaxsbl.fit(*single(dictionary, before), **fresh)}
    return beside_a_fit(dictionary, after, signal, options, "a fresh fit", fresh)


def uncertain(method, sensors, atoms):
    """A posterior, and then its predictions for 100 rows or 100 samples of it."""
    rng = problems.generator()
    dictionary, data, noise = problems.sparse(rng, sensors, atoms, 7, 1, 15)
    dictionary, data, rows = single(dictionary, data[:, 0], problems.gaussian(rng, (100, atoms)))
    fit, key = jaxsbl.fit(dictionary, data, noise=noise), jax.random.key(problems.SEED)
    gamma = np.asarray(fit.gamma)

    def ours(dictionary, data):
        found = jaxsbl.posterior(dictionary, data, fit)
        return found.predict(rows)[1] if method == "predict" else found.sample(key, len(rows))

    def peer(dictionary, data):
        used, mean, root = baselines.on_support(dictionary, data, gamma, float(noise))
        if method == "predict":
            return rows[:, used] @ mean, np.sum((rows[:, used] @ root) ** 2, axis=1)
        draws = np.zeros_like(rows)
        draws[:, used] = mean + rng.standard_normal((len(rows), len(used)), rows.dtype) @ root.T
        return draws

    return Case(ours, (dictionary, data), peer, "NumPy on the support", transforms=atoms < 1000)


def tracking(function, steps, sensors, states):
    rng = problems.generator()
    args = single(*(problems.gaussian(rng, (steps, sensors, *last)) for last in ([states], [])))
    model = np.ones(states, np.float32), 0.9, 0.1
    case = Case(lambda a, t: function(a, t, *model).mean, args, transforms=states < 32)
    if function is jaxsbl.kalman_smoother:
        return case
    return case._replace(
        peer=lambda a, t: baselines.kalman_filter(a, t, *model), peer_name="NumPy's filter"
    )


AZIMUTHS = np.array([-31.3, 12.7, 48.1])


def worst_angle(azimuth):
    """A judge that gives the largest error in degrees. A place without a source holds 0."""
    found = np.asarray(azimuth)
    return np.nan_to_num(doa.angular_error(found[found != 0], AZIMUTHS), nan=180).max()


def locating(positions, elevation=0.0, response=None, is_continued=False, **options):
    """Three sources at 10 dB, whose ``response`` is that of plane waves unless it is given."""
    rng = problems.generator()
    response = doa.steering(positions, AZIMUTHS, elevation) if response is None else response
    before, data = (
        problems.add_noise(rng, np.asarray(response) @ problems.gaussian(rng, (3, 100), True), 10)[
            0
        ]
        for _ in range(2)
    )
    if is_continued:
        options["init"] = doa.locate(before, positions, **options)
    return Case(
        lambda y: jnp.nan_to_num(doa.locate(y, positions, **options).azimuth),
        single(data),
        judge=worst_angle,
        transforms=len(positions) < 20 and not options,
    )


def with_coupling(sensors):
    """A line whose neighbouring sensors are coupled, as its manifold tells `locate`."""
    positions, coupling = doa.ula(sensors), problems.ar1(sensors, 0.3 + 0.1j)

    def manifold(azimuth, elevation):
        return coupling @ doa.steering(positions, azimuth, elevation)

    return locating(positions, response=manifold(AZIMUTHS, 0.0), manifold=manifold)


def in_near_field(sensors):
    positions = doa.ula(sensors)
    response = doa.steering(positions, AZIMUTHS, distance=np.array([9.0, 14.0, 25.0]))
    return locating(positions, response=response, distance=(6, np.inf))


def recorded(microphones, seconds, rate=16_000, band=(600, 3500)):
    """Three sources of white noise, round a ring of microphones that is 10 cm across."""
    from bench.talkers import METHODS

    rng, turns = problems.generator(), 2 * np.pi * np.arange(microphones) / microphones
    ring = 0.05 * np.column_stack([np.cos(turns), np.sin(turns), 0 * turns])
    waveforms = problems.gaussian(rng, (3, seconds * rate))
    pairs = zip(waveforms, AZIMUTHS, strict=True)
    signal = sum(problems.delayed(waveform, rate, ring, azimuth) for waveform, azimuth in pairs)
    ours, peer = (
        lambda x, method=METHODS[name]: method(x, rate, ring, band, 3)
        for name in ("locate_wideband", "NormMUSIC")
    )
    return Case(
        ours, single(problems.add_noise(rng, signal, 10)[0]), peer, "NormMUSIC", worst_angle
    )


def imaging(name):
    """A function of `meeg` on the real auditory response. `bench.imaging` has the peer."""
    import mne

    from bench.recordings import auditory
    from jaxsbl import meeg

    mne.set_log_level("error")
    evoked, forward, noise_cov = auditory()
    return Case(getattr(meeg, name), (evoked.crop(0.05, 0.15), forward, noise_cov))
