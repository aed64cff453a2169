"""What a user would write in NumPy."""

import numpy as np


def mackay(dictionary, data, noise, size=1):
    """MacKay's rule until γ changes by under 1e-4 in relative L1 norm, for at most 1,200 steps."""
    sensors, atoms = dictionary.shape
    data = data.reshape(sensors, -1) / np.sqrt(data.size / sensors).astype(data.real.dtype)
    if data.shape[1] > sensors:
        data = np.linalg.cholesky(data @ data.conj().T)
    adjoint, floor = dictionary.conj().T, float(noise) * np.eye(sensors, dtype=data.dtype)
    gamma = np.full(atoms // size, np.sum(np.abs(data) ** 2) / np.sum(np.abs(dictionary) ** 2))
    for _ in range(1200):
        filters = np.linalg.inv(floor + (dictionary * gamma.repeat(size)) @ adjoint) @ dictionary
        s = np.sum((adjoint.T * filters).real, axis=0).reshape(-1, size).sum(axis=1)
        q = np.sum(np.abs(data.conj().T @ filters) ** 2, axis=0).reshape(-1, size).sum(axis=1)
        # A floor keeps γ clear of subnormal numbers, which would slow the loop many times.
        previous, gamma = gamma, np.maximum(gamma * q / s, 1e-12 * gamma.max())
        if np.abs(gamma - previous).sum() < 1e-4 * previous.sum():
            break
    return gamma
