"""Steps that lower the cost of a few dipoles: adding one, turning them and moving them."""

import numpy as np
from scipy import stats

from jaxsbl.meeg.sources import CorrelatedState, Sources, State, Visible, gain_of, visible

_MOST_STEPS = 40
# A refit that multiplies the sources' power by this has made their fields cancel.
_CANCELLING = 2


def best_addition(state: State, candidates: Visible, least_ratio: float) -> tuple[int, np.ndarray]:
    """Which candidate lowers the cost most, and its moments.

    With s = Φᵀ Σ⁻¹ Φ and q = Φᵀ Σ⁻¹ S Σ⁻¹ Φ, the best atoms are the eigenvectors of q against s.
    Those after the first are used only if their eigenvalue, the ratio, exceeds ``least_ratio``.
    """
    count, size, rank = candidates.fields.shape
    products = candidates.fields.reshape(-1, rank) @ np.hstack([state.axes, state.residual])
    overlaps, filtered = np.split(products.reshape(count, size, -1), [len(state.powers)], axis=2)
    # The last factor keeps s positive where a candidate repeats a source that is very strong.
    explained = state.powers / (1 + state.powers) * (1 - 1e-12)
    whitener = np.linalg.inv(np.linalg.cholesky(np.eye(size) - overlaps * explained @ overlaps.mT))
    whitened = whitener @ (filtered @ filtered.mT) @ whitener.mT
    # A trace is at least the largest eigenvalue and at most `size` times it, and is far cheaper.
    shortlist = np.argsort(-np.trace(whitened, axis1=1, axis2=2))[: 50 + count // 10]
    ratios, axes = np.linalg.eigh(whitened[shortlist])
    ratios[:, :-1] *= ratios[:, :-1] > least_ratio
    best = np.argmax(gain_of(ratios).sum(axis=1))
    winner, strengths = shortlist[best], np.sqrt(np.maximum(ratios[best] - 1, 0))
    moments = (axes[best] * strengths).T @ whitener[winner] @ candidates.moments[winner]
    return winner, moments


def with_best_source(state: State, least_ratio: float) -> State:
    """With one more source, at the best of the scanned vertices."""
    scene, lead_fields = state.scene, state.scene.lead_fields
    best, moments = best_addition(state, scene.scanned, least_ratio)
    location = lead_fields.scanned[[best]]
    added = Sources(location, lead_fields.places[location], moments[None])
    return scene.state(state.sources.joined(added))


def refit(state: State, least_ratio: float, tol: float) -> State:
    """Adjust every source's atoms and position, until the cost falls by less than ``tol``."""
    for _ in range(_MOST_STEPS):
        before, state = state, _descend(reoriented(state, least_ratio), tol)
        is_settled = np.array_equal(before.is_used, state.is_used) and np.all(
            state.scene.lead_fields.is_movable(state.sources.locations)
        )
        if is_settled or before.cost - state.cost < tol:
            break
    return state


def correlated(state: State, samples: float, tol: float) -> State:
    """Refit the positions with a full covariance of the atoms, if they are correlated.

    Taking correlated sources for uncorrelated ones finds them, but draws them towards each other.
    """
    atoms = len(state.owners)
    if state.sources.size < 2:
        return state
    start = CorrelatedState(state.scene, state.sources, state.fields)
    if samples * (state.cost - start.cost) < stats.chi2.isf(0.01, atoms * (atoms - 1) / 2):
        return state
    end = _descend(start, tol)
    # Two correlated dipoles can fit noise by closing in on each other, with vast opposed moments.
    return end if np.sum(end.courses**2) < _CANCELLING * np.sum(start.courses**2) else state


def reoriented(state: State, least_ratio: float) -> State:
    """Give each source in turn its best atoms and, if it cannot move freely, its best vertex."""
    scene, lead_fields = state.scene, state.scene.lead_fields
    for source in range(state.sources.size):
        sources, fields = Sources(*map(np.copy, state.sources)), state.fields.copy()
        location, others = sources.locations[source], state.without(source)
        if lead_fields.is_movable(location):
            candidates = visible(fields[[source], 0])
            sources.moments[source] = best_addition(others, candidates, least_ratio)[1]
        else:
            near = lead_fields.neighbours(location)
            near_fields = scene.whiten(lead_fields.at_vertices(near))
            best, sources.moments[source] = best_addition(others, visible(near_fields), least_ratio)
            sources.locations[source], fields[source, 0] = near[best], near_fields[best]
            sources.positions[source] = lead_fields.places[near[best]]
        state = State(scene, sources, fields)
    is_alive = np.unique(state.owners)
    return State(scene, state.sources.take(is_alive), state.fields[is_alive])


def atom_changes(state: State) -> np.ndarray:
    """As rows, each atom's derivatives in its position, and then each one's in its moment."""
    fields, rank = state.fields[state.owners], state.fields.shape[-1]
    by_position = np.einsum("ao,axor->axr", state.sources.moments[state.is_used], fields[:, 1:])
    return np.vstack([by_position.reshape(-1, rank), fields[:, 0].reshape(-1, rank)])


def slopes(state: State) -> tuple[np.ndarray, np.ndarray]:
    """The cost's gradient and Fisher information: in each position, then each atom's moment."""
    sources, owners = state.sources, state.owners
    atoms, size = len(owners), state.fields.shape[2]
    # Each of these is the derivative d of one atom a, which changes Σ by d aᵀ + a dᵀ if P = I.
    changes = atom_changes(state)
    changed = np.concatenate([np.arange(atoms).repeat(3), np.arange(atoms).repeat(size)])
    d, a = state.power_of(-0.5, state.felt(changes.T)), state.power_of(-0.5, state.paired)
    data, across = state.whitened_data, (d.T @ a)[:, changed]
    gradient = 2 * np.sum(d * (a - data @ (data.T @ a))[:, changed], axis=0)
    information = 2 * (d.T @ d * (a.T @ a)[np.ix_(changed, changed)] + across * across.T)

    # The atoms of a source share its position.
    parameters = np.concatenate(
        [(3 * owners[:, None] + np.arange(3)).ravel(), 3 * sources.size + np.arange(atoms * size)]
    )
    tied = np.eye(3 * sources.size + atoms * size)[parameters]
    return gradient @ tied, tied.T @ information @ tied


def _descend(state: State, tol: float) -> State:
    """Fisher scoring, with the damping of Levenberg and Marquardt."""
    damping = 1e-4
    for _ in range(_MOST_STEPS if state.sources.size else 0):
        gradient, information = slopes(state)
        # The components of one vector share a scale, so the path does not depend on the axes.
        sizes = np.repeat([3, state.fields.shape[2]], [state.sources.size, len(state.owners)])
        scales = np.add.reduceat(information.diagonal(), sizes.cumsum() - sizes).repeat(sizes)
        scales = np.where(scales > 0, scales, np.inf) ** -0.5
        information *= np.outer(scales, scales)
        for _ in range(_MOST_STEPS):
            damped = information + damping * np.eye(len(scales))
            step = -scales * np.linalg.solve(damped, scales * gradient)
            if -gradient @ step < tol:
                return state
            trial = state.at(_moved(state, step))
            if trial.cost < state.cost:
                break
            damping = max(10 * damping, 1e-3)
        else:
            break
        state, saved, damping = trial, state.cost - trial.cost, max(damping / 10, 1e-9)
        if saved < tol:
            break
    return state


def _moved(state: State, step: np.ndarray) -> Sources:
    sources, lead_fields = Sources(*map(np.copy, state.sources)), state.scene.lead_fields
    shifts, turns = np.split(step, [3 * sources.size])
    sources.moments[state.is_used] += turns.reshape(len(state.owners), -1)
    for source in np.flatnonzero(lead_fields.is_movable(sources.locations)):
        sources.locations[source], sources.positions[source] = lead_fields.confine(
            sources.locations[source], sources.positions[source] + shifts.reshape(-1, 3)[source]
        )
    return sources
