"""Weighting the data's frequencies, so that its noise is nearer white in time.

The brain's background is far stronger at low frequencies. Left as it is, a few slow waves are all
that a short window holds of it, and they look like sources. Every channel gets the same weights,
so the sources keep their fields.
"""

import numpy as np

# The width of a band, in the logarithm of the frequency.
_BAND = 0.4
# Only bands above this share of the typical noisy band are lowered. To lower the others too would
# raise the weight of a filter's stop band, where there is no signal.
_SHARE = 0.2
# Nor is a band lowered below this times the mean, which the bands of white noise reach by chance.
_CHANCE = 1.3


def frequency_weights(noise: np.ndarray) -> np.ndarray:
    """A weight for each column of some noise's cosine transform, which keeps its total power."""
    spectrum = np.sum(noise**2, axis=0)
    if not spectrum.any():
        return np.ones(len(spectrum))
    places = np.log(np.arange(len(spectrum)) + 3.0)
    bands = np.unique(places // _BAND, return_inverse=True)[1]
    centres, powers = (np.bincount(bands, x) / np.bincount(bands) for x in (places, spectrum))
    smooth = np.interp(places, centres, powers / spectrum.mean())
    ceiling = max(_CHANCE, _SHARE * np.mean(smooth**2))
    squares = ceiling / np.maximum(smooth, ceiling)
    return np.sqrt(squares * spectrum.sum() / (squares @ spectrum))
