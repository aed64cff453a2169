"""How much a source must gain to be counted."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsbl.doa.region import Region

# About the chance that noise alone yields a source, and one that the user expects.
_FALSE_ALARMS, _FALSE_IF_EXPECTED = 0.015, 0.2


def price(region: Region, ratio: ArrayLike, is_expected: ArrayLike) -> Array:
    """The log-likelihood ratio that noise alone seldom reaches anywhere, by Rice's formula.

    ``ratio`` is that of the source's energy to what the noise would give it. It is well above 1
    when it comes from few numbers, and noise then reaches the same likelihood less often.
    """
    rough = jnp.log(region.beams / jnp.where(is_expected, _FALSE_IF_EXPECTED, _FALSE_ALARMS))
    return rough - jnp.log(ratio) / 2 + (region.dimensions - 1) * jnp.log(rough)
