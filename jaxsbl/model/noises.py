"""Models of unknown noise. Each gives the sensors' variances as a function of positive *levels*."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from jax import Array
from jax.typing import ArrayLike

from jaxsbl.model.parts import Part, pytree


@dataclass(frozen=True)
class Noise(Part, ABC):
    """Noise that is independent between sensors, with variances that `fit` learns.

    To add a model, subclass this, decorate it with `pytree`, and write its two methods. Levels are
    in the units of a variance, so that doubling all of them doubles every variance.
    """

    takes_padding: ClassVar[bool] = False
    """Whether sensors can be added, as they cannot if the model holds arrays over them."""

    @abstractmethod
    def variances(self, levels: Array) -> Array:
        """An array that broadcasts to (bins, sensors)."""

    @abstractmethod
    def levels(self, variances: Array) -> Array:
        """The levels, of any shape, that come near ``variances`` of shape (bins, sensors)."""


@pytree
class WhiteNoise(Noise):
    """One level in each bin: the model of ``noise=None``, and of a given noise once whitened."""

    takes_padding: ClassVar[bool] = True

    def variances(self, levels: Array) -> Array:
        return levels[:, None]

    def levels(self, variances: Array) -> Array:
        return variances.mean(axis=1)


@pytree
class ScaledNoise(Noise):
    """Noise of a known shape, at one unknown level that all bins share.

    Parameters
    ----------
    shape
        In any form that `fit` takes as a given noise: a number, a variance for each sensor, or a
        covariance. Its size does not matter.
    """

    shape: ArrayLike | None = 1.0

    takes_padding: ClassVar[bool] = True

    def variances(self, levels: Array) -> Array:
        # The dictionary and the data have been whitened by the shape.
        return levels

    def levels(self, variances: Array) -> Array:
        return variances.mean()


@pytree
class SensorNoise(Noise):
    """An unknown variance for each sensor, in each bin."""

    takes_padding: ClassVar[bool] = True

    def variances(self, levels: Array) -> Array:
        return levels

    def levels(self, variances: Array) -> Array:
        return variances


@pytree
class ImpulsiveNoise(WhiteNoise):
    """White noise of unknown level, with outlying snapshots or, as in regression, outlying rows.

    `Fit.noise` is then the squared scale of the typical noise, and `posterior` and the beamformers
    of that fit weight the outliers down. It needs the snapshots, and not their `Covariance`.
    """
