"""Setting aside the sensors that share nothing with the others, over several bins."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array, lax

from jaxsbl.doa.manifold import Scene
from jaxsbl.linalg import abs2, gram, safe_divide, safe_sqrt

# A sensor is set aside if the median one shares this many times as much with the others, and if
# that is the second number of deviations above chance.
_INCOHERENT, _CLEAR = 4, 16


def without_faulty_sensors(scene: Scene) -> tuple[Scene, Array]:
    """The scene without the sensors that are dead or hiss, and which those are."""
    problem = scene.problem
    if problem.bins == 1 or scene.whitener.ndim == 3:
        # In one bin, many sources can cancel between sensors. A noise covariance mixes the sensors.
        return scene, jnp.zeros(problem.sensors, bool)
    data = lax.stop_gradient(problem.data)
    norms = safe_sqrt(abs2(data).sum(axis=-1))
    is_live, is_measured = norms > 0, problem.measured.any(axis=0)
    is_faulty = is_measured & ~is_live.any(axis=0) & is_live.any()
    # A user's own sensors may be directional, and so hear little of what the others do.
    if scene.manifold.function is None:
        squares = abs2(gram(safe_divide(data, norms[..., None]))).sum(axis=-1)
        # By chance, the squared coherence of two sensors is one over the number of snapshots.
        chance = 1 + (is_live.sum(axis=1, keepdims=True) - 1) / problem.snapshots
        shared = jnp.mean(squares - is_live * chance, axis=0)
        median = jnp.nanmedian(jnp.where(is_measured, shared, jnp.nan))
        deviation = (problem.sensors / problem.bins) ** 0.5 / problem.snapshots
        is_faulty |= is_measured & (median > _CLEAR * deviation) & (_INCOHERENT * shared < median)

    measured = problem.measured & ~is_faulty
    problem = replace(
        problem,
        dictionary=replace(problem.dictionary, whitener=scene.whitener * measured),
        data=problem.data * measured[..., None],
        measured=measured,
        rank=measured.sum(axis=-1, dtype=problem.rank.dtype),
    )
    return replace(scene, problem=problem), is_faulty
