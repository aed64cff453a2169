"""The real recordings that the benchmarks and the tests share."""

from pathlib import Path

import numpy as np

RECORDINGS = Path(__file__).parents[2] / "shared" / "data"
AUDITORY_DIPOLES = [[-60, 3, 58], [50, 12, 68]]


def auditory(folder=RECORDINGS, eeg=False, spacing=7.0):
    """MNE's sample right-auditory response, a forward model, and the noise covariance."""
    import mne

    with mne.use_log_level("error"):
        evoked = mne.read_evokeds(folder / "meg" / "right_auditory-ave.fif", 0, baseline=(None, 0))
        sphere = mne.make_sphere_model((0, 0, 0.04), 0.095 if eeg else None)
        space = mne.setup_volume_source_space(
            pos=spacing, sphere=(0, 0, 0.04, 0.078), mindist=0, exclude=20
        )
        forward = mne.make_forward_solution(evoked.info, None, space, sphere, eeg=eeg)
        return evoked, forward, mne.read_cov(folder / "meg" / "test-cov.fif")


def lead_fields(info, positions, head):
    """MNE's exact fields of dipoles at any positions, of shape (positions, channels, 3)."""
    import mne

    with mne.use_log_level("error"):
        normals = np.tile([0.0, 0.0, 1.0], (len(positions), 1))
        space = mne.setup_volume_source_space(pos={"rr": positions, "nn": normals})
        forward = mne.make_forward_solution(info, None, space, head)
    rows = mne.pick_channels(forward["sol"]["row_names"], info.ch_names, ordered=True)
    return forward["sol"]["data"][rows].reshape(len(rows), len(positions), 3).transpose(1, 0, 2)
