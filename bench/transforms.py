"""Seeded problems whose dictionaries are operators, for the benchmarks and the tests."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import jaxsbl
from bench.problems import gaussian


class Task(NamedTuple):
    operator: jaxsbl.Operator
    truth: np.ndarray
    data: np.ndarray
    noise: float

    def error(self, estimate):
        """Relative, in decibels."""
        miss = np.linalg.norm(np.asarray(estimate) - self.truth)
        return 20 * np.log10(miss / np.linalg.norm(self.truth))


def measured(rng, function, truth, deviation):
    clean = np.asarray(function(jnp.asarray(truth)))
    data = clean + deviation * gaussian(rng, clean.shape, np.iscomplexobj(clean))
    return Task(
        jaxsbl.Operator(function, len(truth)), truth, data.astype(clean.dtype), deviation**2
    )


def spikes(rng, atoms, share, complex_=False):
    """Gaussian amplitudes on a share of the atoms."""
    return gaussian(rng, atoms, complex_) * (rng.permutation(atoms) < share * atoms)


def cosines(rng, atoms, share=0.05, deviation=0.01):
    """A quarter of the rows of the orthonormal cosine transform."""
    rows = np.sort(rng.choice(atoms, atoms // 4, replace=False))
    # Makhoul's method needs one real FFT, where jax.scipy.fft.dct takes a complex one.
    twiddles = np.exp(-0.5j * np.pi * rows / atoms) * np.sqrt((1 + (rows > 0)) / atoms)
    twiddles = np.where(rows > atoms // 2, twiddles.conj(), twiddles)
    folded = np.minimum(rows, atoms - rows)

    def function(x):
        return (jnp.fft.rfft(jnp.concatenate([x[::2], x[:0:-2]]))[folded] * twiddles).real

    return measured(rng, function, spikes(rng, atoms, share), deviation)


def convolution(kernel):
    """The circular convolution with a kernel that has the shape of the signal."""
    response = np.fft.rfftn(kernel)
    return lambda x: jnp.fft.irfftn(jnp.fft.rfftn(x.reshape(kernel.shape)) * response).ravel()


def decays(rng, atoms, share=0.05, deviation=0.01):
    """Positive spikes, each of which decays by 4% a sample, as in calcium imaging."""
    truth = rng.exponential(1.5, atoms) * (spikes(rng, atoms, share) != 0)
    return measured(rng, convolution(0.96 ** np.arange(atoms)), truth, deviation)


def blurred(rng, *shape, width=2.0, share=0.02, deviation=0.01):
    """Spikes on a line or a plane, under a Gaussian blur with this deviation in samples."""
    offsets = np.meshgrid(*[np.fft.fftfreq(size, 1 / size) for size in shape], indexing="ij")
    kernel = np.exp(-sum(offset**2 for offset in offsets) / (2 * width**2))
    return measured(rng, convolution(kernel), spikes(rng, kernel.size, share), deviation)


def tones(rng, atoms, share=0.02, deviation=0.03):
    """Complex tones on a grid that is four times finer than the samples resolve."""
    truth, samples = spikes(rng, atoms, share, complex_=True), atoms // 4
    return measured(rng, lambda x: jnp.fft.fft(x)[:samples] / samples**0.5, truth, deviation)


def haar_image(coefficients, levels):
    """The square image with these Haar coefficients, which run from coarse to fine."""
    side = round(len(coefficients) ** 0.5) >> levels
    image = coefficients[: side**2].reshape(side, side)
    for _ in range(levels):
        across, down, both = coefficients[side**2 : 4 * side**2].reshape(3, side, side)
        upper = jnp.stack([image + across + down + both, image - across + down - both], axis=-1)
        lower = jnp.stack([image + across - down - both, image - across - down + both], axis=-1)
        side *= 2
        image = jnp.stack([upper, lower], axis=1).reshape(side, side) / 2
    return image


def haar_coefficients(image, levels):
    details = []
    for _ in range(levels):
        a, b, c, d = image[::2, ::2], image[::2, 1::2], image[1::2, ::2], image[1::2, 1::2]
        details = [(a - b + c - d) / 2, (a + b - c - d) / 2, (a - b - c + d) / 2, *details]
        image = (a + b + c + d) / 2
    return np.concatenate([part.ravel() for part in (image, *details)])


def phantom(rng, side, ellipses=30):
    """Overlapping ellipses, each of one grey."""
    points = np.stack(np.meshgrid(*[np.linspace(-1, 1, side)] * 2), axis=-1)
    image = 0.5 * (np.linalg.norm(points / [0.85, 0.95], axis=-1) < 1)
    for _ in range(ellipses):
        turn = np.linalg.qr(rng.standard_normal((2, 2)))[0]
        offsets = (points - rng.uniform(-0.5, 0.5, 2)) @ turn / rng.uniform(0.03, 0.3, 2)
        image += (
            rng.choice([-1, 1]) * rng.uniform(0.1, 0.3) * (np.linalg.norm(offsets, axis=-1) < 1)
        )
    return image


def scanned(rng, side, share=None, deviation=0.01):
    """A real image from a third of its Fourier coefficients, the low ones most often, as in MRI.

    It is a `phantom`, or else has random weights on a ``share`` of the wavelets. A small phantom
    is mostly edges, and so too dense for any method.
    """
    levels = side.bit_length() - 5
    radius = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side)).ravel()
    order = np.argsort(rng.exponential(size=radius.size) * (0.02 + radius) ** 2)
    rows = np.sort(order[: radius.size // 3])

    def function(x):
        seen = jnp.fft.rfft2(haar_image(x, levels)).ravel()[rows] * (2**0.5 / side)
        return jnp.concatenate([seen.real, seen.imag])

    if share is not None:
        return measured(rng, function, spikes(rng, side**2, share), deviation)
    return measured(rng, function, haar_coefficients(phantom(rng, side), levels), deviation)
