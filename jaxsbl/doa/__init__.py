"""Direction finding. Angles are in degrees."""

from jaxsbl.doa.arrays import circular, coprime, nested, rectangular, ula
from jaxsbl.doa.found import Found
from jaxsbl.doa.locating import locate
from jaxsbl.doa.simulation import angular_error, cramer_rao, simulate
from jaxsbl.doa.waves import steering
from jaxsbl.doa.wideband import locate_wideband

__all__ = [
    "Found",
    "angular_error",
    "circular",
    "coprime",
    "cramer_rao",
    "locate",
    "locate_wideband",
    "nested",
    "rectangular",
    "simulate",
    "steering",
    "ula",
]
