"""Direction finding. Angles are in degrees."""

from jaxsbl.doa.arrays import circular, coprime, nested, rectangular, ula
from jaxsbl.doa.simulation import angular_error, cramer_rao, simulate
from jaxsbl.doa.waves import steering

__all__ = [
    "angular_error",
    "circular",
    "coprime",
    "cramer_rao",
    "nested",
    "rectangular",
    "simulate",
    "steering",
    "ula",
]
