"""Sparse Bayesian learning on JAX."""

from jaxsbl.estimation.beamformers import Beamformer, bartlett, music, mvab, rvm_gamma, rvm_nu
from jaxsbl.estimation.fitting import ConvergenceWarning, fit
from jaxsbl.estimation.inference import Posterior, cost, model_covariance, posterior
from jaxsbl.estimation.result import Fit
from jaxsbl.model.inputs import Covariance
from jaxsbl.model.priors import Blocks
from jaxsbl.model.status import Status
from jaxsbl.solvers.base import Solver, State
from jaxsbl.solvers.fixed_point import EM, Convex, MacKay
from jaxsbl.solvers.newton import Newton

__all__ = [
    "EM",
    "Beamformer",
    "Blocks",
    "ConvergenceWarning",
    "Convex",
    "Covariance",
    "Fit",
    "MacKay",
    "Newton",
    "Posterior",
    "Solver",
    "State",
    "Status",
    "bartlett",
    "cost",
    "fit",
    "model_covariance",
    "music",
    "mvab",
    "posterior",
    "rvm_gamma",
    "rvm_nu",
]
