"""The papers' equations in dense, double-precision NumPy. Nothing here uses the package."""

import numpy as np

from bench.problems import ar1


def adjoint(matrix):
    return matrix.conj().swapaxes(-1, -2)


def sample_covariance(data):
    data = np.asarray(data).reshape(len(data), -1) * np.float64(1)
    return data @ adjoint(data) / data.shape[1]


def noise_covariance(noise, sensors):
    noise = np.asarray(noise) * np.float64(1)
    return noise if noise.ndim == 2 else np.eye(sensors) * noise


def prior_covariance(gamma, size=1, rho=0.0):
    return np.kron(np.diag(np.asarray(gamma, float)), ar1(size, float(rho)))


def model_covariance(dictionary, gamma, noise, size=1, rho=0.0):
    folded = fold(dictionary, size, rho)
    signal = folded * np.repeat(np.asarray(gamma, float), size) @ adjoint(folded)
    return noise_covariance(noise, len(dictionary)) + signal


def fold(dictionary, size, rho):
    """Each block of atoms times a square root of its correlation matrix."""
    values, vectors = np.linalg.eigh(ar1(size, float(rho)))
    root = vectors * np.sqrt(np.maximum(values, 0))
    return (np.reshape(dictionary, (-1, size)) @ root).reshape(np.shape(dictionary))


def cost(dictionary, data, gamma, noise, size=1, rho=0.0):
    sigma = model_covariance(dictionary, gamma, noise, size, rho)
    misfit = np.trace(np.linalg.solve(sigma, sample_covariance(data))).real
    return np.linalg.slogdet(sigma)[1] + misfit


def traces(dictionary, data, gamma, noise, size=1, rho=0.0):
    """s and q of every block."""
    folded = fold(dictionary, size, rho)
    filters = np.linalg.solve(model_covariance(dictionary, gamma, noise, size, rho), folded)
    outputs = adjoint(np.reshape(data, (len(data), -1))) @ filters
    s, q = np.sum(folded.conj() * filters, axis=0).real, np.mean(np.abs(outputs) ** 2, axis=0)
    return s.reshape(-1, size).sum(axis=1), q.reshape(-1, size).sum(axis=1)


def distance(gamma, s, q):
    """The optimality, from s and q."""
    gamma = np.asarray(gamma, float)
    imbalance = np.sum(gamma * np.abs(s - q)) / max(1, np.sum(gamma * s))
    return max(np.max(q[s > 0] / s[s > 0]) - 1, imbalance)


def optimality(dictionary, data, gamma, noise, size=1, rho=0.0):
    return distance(gamma, *traces(dictionary, data, gamma, noise, size, rho))


def posterior(dictionary, data, gamma, noise, size=1, rho=0.0):
    """The mean and covariance of the amplitudes."""
    prior = prior_covariance(gamma, size, rho)
    sigma = model_covariance(dictionary, gamma, noise, size, rho)
    gain = adjoint(np.linalg.solve(sigma, dictionary @ prior))
    return gain @ data, prior - gain @ dictionary @ prior


def em_step(dictionary, data, gamma, noise, size=1, rho=0.0):
    """γ_b = tr(C⁻¹ E[x_b x_bᴴ]) / size."""
    mean, covariance = posterior(dictionary, data, gamma, noise, size, rho)
    moments = (covariance + sample_covariance(mean)).reshape(len(gamma), size, len(gamma), size)
    return np.einsum("ij,bjbi->b", np.linalg.inv(ar1(size, rho)), moments).real / size


def conditioned(dictionary, data, prior, noise):
    """For one snapshot and any prior covariance: the cost, the posterior mean and covariance."""
    sigma = noise_covariance(noise, len(dictionary)) + dictionary @ prior @ adjoint(dictionary)
    gain = adjoint(np.linalg.solve(sigma, dictionary @ prior))
    value = np.linalg.slogdet(sigma)[1] + (data.conj() @ np.linalg.solve(sigma, data)).real
    return value, gain @ data, prior - gain @ dictionary @ prior
