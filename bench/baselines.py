"""What a user would write in NumPy, in the precision of the inputs."""

import numpy as np

# A floor keeps γ clear of subnormal numbers, which would slow a loop many times.
RULES = {
    "EM": lambda gamma, s, q, size: gamma + gamma**2 * (q - s) / size,
    "MacKay": lambda gamma, s, q, _: np.maximum(gamma * q / s, 1e-12 * gamma.max()),
    "Convex": lambda gamma, s, q, _: np.maximum(gamma * np.sqrt(q / s), 1e-12 * gamma.max()),
}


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
        previous, gamma = gamma, RULES["MacKay"](gamma, s, q, size)
        if np.abs(gamma - previous).sum() < 1e-4 * previous.sum():
            break
    return gamma


def iterate(rule, dictionary, data, noise, size, steps):
    """A given number of steps of one of the `RULES`."""
    root = _root(data)
    gamma = _uniform(dictionary, root, size)
    for _ in range(steps):
        gamma = RULES[rule](gamma, *_traces(dictionary, root, gamma, noise, size), size)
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
