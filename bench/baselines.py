"""What a user would write in NumPy, in the precision of the inputs."""

import numpy as np


def _root(data):
    data = data.reshape(len(data), -1) / (data.size / len(data)) ** 0.5
    return np.linalg.cholesky(data @ data.conj().T) if data.shape[1] > len(data) else data


def _sigma(dictionary, gamma, noise):
    floor = float(noise) * np.eye(len(dictionary), dtype=dictionary.dtype)
    return floor + (dictionary * gamma) @ dictionary.conj().T


def _traces(dictionary, root, gamma, noise, size):
    filters = np.linalg.inv(_sigma(dictionary, gamma.repeat(size), noise)) @ dictionary
    s, q = (dictionary.conj() * filters).real, np.abs(root.conj().T @ filters) ** 2
    return (x.sum(axis=0).reshape(-1, size).sum(axis=1) for x in (s, q))


def _uniform(dictionary, root, size):
    level = np.sum(np.abs(root) ** 2) / np.sum(np.abs(dictionary) ** 2)
    return np.full(dictionary.shape[1] // size, level)


def mackay(dictionary, data, noise, size=1):
    """MacKay's rule until γ changes by under 1e-4 in relative L1 norm, for at most 1,200 steps."""
    root = _root(data)
    gamma = _uniform(dictionary, root, size)
    for _ in range(1200):
        s, q = _traces(dictionary, root, gamma, noise, size)
        # A floor keeps γ clear of subnormal numbers, which would slow the loop many times.
        previous, gamma = gamma, np.maximum(gamma * q / s, 1e-12 * gamma.max())
        if np.abs(gamma - previous).sum() < 1e-4 * previous.sum():
            break
    return gamma


def em(dictionary, data, noise, size, steps):
    root = _root(data)
    gamma = _uniform(dictionary, root, size)
    for _ in range(steps):
        s, q = _traces(dictionary, root, gamma, noise, size)
        gamma = gamma + gamma**2 * (q - s) / size
    return gamma


def posterior(dictionary, data, gamma, noise):
    filters = np.linalg.inv(_sigma(dictionary, gamma, noise)) @ dictionary * gamma
    return filters.conj().T @ data, gamma * (1 - np.sum(dictionary.conj() * filters, axis=0).real)


def cost(dictionary, data, gamma, noise):
    sigma, root = _sigma(dictionary, gamma, noise), _root(data)
    return np.linalg.slogdet(sigma)[1] + np.vdot(root, np.linalg.solve(sigma, root)).real


def _unit_gain(dictionary, root, covariance):
    filters = np.linalg.inv(covariance) @ dictionary
    weights = filters / np.sum(dictionary.conj() * filters, axis=0).real
    power = np.sum(np.abs(root.conj().T @ weights) ** 2, axis=0)
    return power, power / np.sum(np.abs(weights) ** 2, axis=0)


def rvm_nu(dictionary, data, gamma, noise):
    return _unit_gain(dictionary, _root(data), _sigma(dictionary, gamma, noise))


def mvab(dictionary, data, *_):
    root = _root(data)
    return _unit_gain(dictionary, root, root @ root.conj().T)


def music(dictionary, data, *_, sources=4):
    outside = np.linalg.eigh(data @ data.conj().T)[1][:, :-sources].conj().T @ dictionary
    return np.sum(np.abs(dictionary) ** 2, axis=0) / np.sum(np.abs(outside) ** 2, axis=0)
