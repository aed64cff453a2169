"""What a user would write in NumPy, in the precision of the inputs.

The closed forms take their functions from their arguments, so they also run under ``jax.jit``.
"""

import numpy as np

from bench.problems import ar1

# A floor keeps γ clear of subnormal numbers, which would slow a loop many times.
RULES = {
    "EM": lambda gamma, s, q, size: gamma + gamma**2 * (q - s) / size,
    "MacKay": lambda gamma, s, q, _: np.maximum(gamma * q / s, 1e-12 * gamma.max()),
    "Convex": lambda gamma, s, q, _: np.maximum(gamma * np.sqrt(q / s), 1e-12 * gamma.max()),
}


def _root(data):
    xp = data.__array_namespace__()
    data = data.reshape(len(data), -1) / (data.size / len(data)) ** 0.5
    return xp.linalg.cholesky(data @ data.conj().T) if data.shape[1] > len(data) else data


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


def split_em(dictionary, data, noise, size, rho, steps):
    """Steps of PC-SBL if ρ is 0, or else of KC-SBL, for real data and equal noise shares."""
    correlation = ar1(size, rho).astype(dictionary.dtype)
    rows = dictionary.T.reshape(-1, size, len(dictionary)).swapaxes(0, 1).copy()
    mixed = np.tensordot(correlation, rows, 1)
    information, root = rows @ rows.mT * float(size / noise), _root(data)
    gamma, floor = (
        _uniform(dictionary, root, size),
        float(noise) * np.eye(len(root), dtype=root.dtype),
    )
    for _ in range(steps):
        signal = gamma[:, None] * mixed
        inverse = np.linalg.inv(
            floor + rows.reshape(-1, len(root)).T @ signal.reshape(-1, len(root))
        )
        observed = information @ signal + rows
        if rho:
            gains = _smooth(information, observed, gamma, rho)
            gains[1:] = (gains[1:] - rho * gains[:-1]) / (1 - rho**2) ** 0.5
        else:
            gains = np.linalg.inv(information + np.diag(1 / gamma)) @ observed
        gains = gains.reshape(-1, len(root))
        filters = gains @ inverse
        added = np.sum((filters @ root) ** 2, axis=1) - np.sum(filters * gains, axis=1)
        gamma = gamma + added.reshape(size, -1).mean(axis=0)
    return gamma


def _smooth(information, observed, gamma, rho):
    """The means of the Rauch-Tung-Striebel smoother, from measurements in information form."""
    covariance, predicted, history = np.diag(gamma), np.zeros_like(observed[0]), []
    for measured, values in zip(information, observed, strict=True):
        precision = np.linalg.inv(covariance)
        filtered = np.linalg.inv(precision + measured)
        mean = filtered @ (precision @ predicted + values)
        history.append((precision, filtered, mean))
        covariance, predicted = rho**2 * filtered + (1 - rho**2) * np.diag(gamma), rho * mean
    precisions, covariances, means = map(np.array, zip(*history, strict=True))
    for m in reversed(range(len(means) - 1)):
        means[m] += rho * covariances[m] @ precisions[m + 1] @ (means[m + 1] - rho * means[m])
    return means


def posterior(dictionary, data, gamma, noise):
    xp = data.__array_namespace__()
    filters = xp.linalg.inv(_sigma(dictionary, gamma, noise)) @ dictionary * gamma
    return filters.conj().T @ data, gamma * (1 - (dictionary.conj() * filters).sum(axis=0).real)


def on_support(dictionary, data, gamma, noise):
    """For real data: the atoms in use, their posterior mean, and a root of its covariance."""
    (used,) = np.nonzero(gamma)
    columns = dictionary[:, used]
    precision = columns.T @ columns / noise + np.diag(1 / gamma[used])
    root = np.linalg.inv(np.linalg.cholesky(precision)).T
    return used, root @ (root.T @ (columns.T @ data)) / noise, root


def kalman_filter(dictionaries, observations, gamma, rho, noise):
    """The means of the textbook filter, for real data."""
    mean, covariance, means = np.zeros_like(gamma), np.diag(gamma), []
    floor = noise * np.eye(observations.shape[1], dtype=gamma.dtype)
    for dictionary, observed in zip(dictionaries, observations, strict=True):
        cross = dictionary @ covariance
        gain = np.linalg.solve(cross @ dictionary.T + floor, cross).T
        means.append(mean + gain @ (observed - dictionary @ mean))
        mean = rho * means[-1]
        covariance = rho**2 * (covariance - gain @ cross) + (1 - rho**2) * np.diag(gamma)
    return np.array(means)


def cost(dictionary, data, gamma, noise):
    xp, sigma, root = data.__array_namespace__(), _sigma(dictionary, gamma, noise), _root(data)
    return xp.linalg.slogdet(sigma)[1] + xp.vdot(root, xp.linalg.solve(sigma, root)).real


def _unit_gain(dictionary, root, covariance):
    filters = root.__array_namespace__().linalg.inv(covariance) @ dictionary
    weights = filters / (dictionary.conj() * filters).sum(axis=0).real
    power = (abs(root.conj().T @ weights) ** 2).sum(axis=0)
    return power, power / (abs(weights) ** 2).sum(axis=0)


def rvm_nu(dictionary, data, gamma, noise):
    return _unit_gain(dictionary, _root(data), _sigma(dictionary, gamma, noise))


def mvab(dictionary, data, *_):
    root = _root(data)
    return _unit_gain(dictionary, root, root @ root.conj().T)


def music(dictionary, data, *_, sources=4):
    xp = data.__array_namespace__()
    outside = xp.linalg.eigh(data @ data.conj().T)[1][:, :-sources].conj().T @ dictionary
    return (abs(dictionary) ** 2).sum(axis=0) / (abs(outside) ** 2).sum(axis=0)
