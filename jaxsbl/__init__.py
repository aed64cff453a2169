"""Sparse Bayesian learning on JAX."""

from jaxsbl import doa
from jaxsbl.estimation.beamformers import Beamformer, bartlett, music, mvab, rvm_gamma, rvm_nu
from jaxsbl.estimation.fitting import fit
from jaxsbl.estimation.inference import cost, model_covariance, posterior
from jaxsbl.estimation.prediction import Posterior
from jaxsbl.estimation.result import Fit
from jaxsbl.estimation.tracking import Filtered, Smoothed, kalman_filter, kalman_smoother
from jaxsbl.interruption import Interrupted
from jaxsbl.learning import Learned, learn
from jaxsbl.model.evidence import Evidence
from jaxsbl.model.inputs import Covariance
from jaxsbl.model.noises import ImpulsiveNoise, Noise, ScaledNoise, SensorNoise
from jaxsbl.model.operator import Operator
from jaxsbl.model.parts import pytree
from jaxsbl.model.priors import Blocks, Clusters, Prior, Temporal
from jaxsbl.model.problem import Parameters, Problem
from jaxsbl.model.status import ConvergenceWarning, Status
from jaxsbl.solvers.base import Solver, State
from jaxsbl.solvers.fixed_point import EM, Convex, MacKay
from jaxsbl.solvers.kcsbl import KCSBL
from jaxsbl.solvers.newton import Newton
from jaxsbl.solvers.pcsbl import PCSBL
from jaxsbl.trials import monte_carlo

__all__ = [
    "EM",
    "KCSBL",
    "PCSBL",
    "Beamformer",
    "Blocks",
    "Clusters",
    "ConvergenceWarning",
    "Convex",
    "Covariance",
    "Evidence",
    "Filtered",
    "Fit",
    "ImpulsiveNoise",
    "Interrupted",
    "Learned",
    "MacKay",
    "Newton",
    "Noise",
    "Operator",
    "Parameters",
    "Posterior",
    "Prior",
    "Problem",
    "ScaledNoise",
    "SensorNoise",
    "Smoothed",
    "Solver",
    "State",
    "Status",
    "Temporal",
    "bartlett",
    "cost",
    "doa",
    "fit",
    "kalman_filter",
    "kalman_smoother",
    "learn",
    "model_covariance",
    "monte_carlo",
    "music",
    "mvab",
    "posterior",
    "pytree",
    "rvm_gamma",
    "rvm_nu",
]
