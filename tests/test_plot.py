"""The plots, and the demo."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxsbl import demo, plot


@pytest.fixture
def ax():
    yield plt.subplots()[1]
    plt.close("all")


def test_a_sparse_spectrum_in_decibels(ax):
    assert plot.spectrum([0, 1, 2], [0, 10, 1], sources=[1], decibels=True, ax=ax) is ax
    assert_allclose(ax.lines[0].get_ydata(), [-40, 0, -10])
    assert ax.lines[1].get_xdata() == [1, 1]
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("azimuth (degrees)", "power (dB below peak)")


def test_a_spectrum_over_two_angles_follows_meshgrid(ax):
    azimuth, elevation = np.meshgrid([0, 10, 20], [5, 15])
    plot.spectrum_2d(
        [0, 10, 20], [5, 15], (azimuth + elevation).ravel(), sources=([10], [5]), ax=ax
    )
    assert_allclose(ax.collections[0].get_array(), azimuth + elevation)
    assert ax.collections[1].get_offsets().tolist() == [[10, 5]]
    with pytest.raises(ValueError, match=r"\(2, 3\)"):
        plot.spectrum_2d([0, 10, 20], [5, 15], azimuth.T, ax=ax)


def test_convergence_shows_the_excess(ax):
    assert_allclose(plot.convergence([5, 3, 2], ax=ax).lines[0].get_ydata(), [3, 1, np.nan])


def test_error_bars_span_two_deviations(ax):
    plot.blocks([1, 2, 0, 0], [0.25, 1, 0, 0], 2, truth=[1, 2, 0, 0], ax=ax)
    assert_allclose(ax.collections[0].get_segments()[1], [[1, 0], [1, 4]])
    ax.clear()
    plot.blocks(np.ones(10), np.ones(10), [1, 3, 2, 4], ax=ax)
    assert [(span.get_x(), span.get_width()) for span in ax.patches] == [(0.5, 3), (5.5, 4)]


def test_the_band_covers_the_true_error_as_often_as_it_claims(ax, rng):
    plot.error_curve(np.arange(1000), 2 * rng.standard_normal((1000, 300)), ax=ax)
    band = ax.collections[0].get_paths()[0].vertices
    covered = [
        band[band[:, 0] == x, 1].min() < 2 < band[band[:, 0] == x, 1].max() for x in range(1000)
    ]
    assert 0.92 < np.mean(covered) < 0.97


def test_failed_trials_are_left_out_and_counted(ax):
    errors = np.ma.array(np.tile([3.0, 4, 0, 0, 0], (5, 1)))
    errors[1, 4], errors[2, 4], errors[3, 2:], errors[4] = np.nan, np.inf, np.ma.masked, np.nan
    plot.error_curve(range(5), errors, ax=ax).figure.canvas.draw()
    assert_allclose(ax.lines[0].get_ydata(), np.sqrt([5, 6.25, 6.25, 12.5, np.nan]))
    shares = [(text.xy[0], text.get_text()) for text in ax.texts]
    assert shares == [(1, "20% failed"), (2, "20% failed"), (3, "60% failed"), (4, "100% failed")]
    assert all(text.get_window_extent().overlaps(ax.bbox) for text in ax.texts)
    band = ax.collections[0].get_paths()[0].vertices
    assert_allclose(band[band[:, 0] == 3, 1].max() ** 2, 12.5 * np.exp(1.96 * 0.28 / 2**0.5))


def test_a_curve_of_nothing_but_failures(ax):
    plot.error_curve([10, 20], np.full((2, 3), np.nan), ax=ax).figure.canvas.draw()
    assert [text.get_text() for text in ax.texts] == ["100% failed"] * 2
    assert ax.get_xlim()[0] < 10 < 20 < ax.get_xlim()[1]


@pytest.mark.parametrize(
    "draw",
    [
        lambda x, ax: plot.spectrum(x, x, sources=x, decibels=True, ax=ax),
        lambda x, ax: plot.spectrum_2d([0, 1, 2], [0, 1], [x, x], sources=(x, x), ax=ax),
        lambda x, ax: plot.convergence(-x, ax=ax),
        lambda x, ax: plot.blocks(x, x, 1, truth=x, ax=ax),
        lambda x, ax: plot.error_curve(x, [x, x, x], ax=ax),
    ],
)
def test_a_masked_entry_is_drawn_as_nan(draw):
    pictures = []
    for values in np.ma.array([1, 2, 1000], mask=[0, 0, 1]), np.array([1, 2, np.nan]):
        figure = draw(values, plt.subplots(dpi=30)[1]).figure
        figure.canvas.draw()
        pictures.append(np.array(figure.canvas.buffer_rgba()))
        plt.close(figure)
    assert np.array_equal(*pictures)


@pytest.mark.parametrize("label", [r"$\nosuch$ 5$", "_first"])
def test_labels_stay_text(ax, label):
    plot.error_curve([0, 1], np.ones((2, 3)), xlabel=label, label=label, ax=ax).figure.canvas.draw()
    assert ax.get_legend().get_texts()[0].get_text().replace(r"\$", "$").strip() == label


def test_the_demo(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["demo", str(tmp_path / "figure.png")])
    demo.main()
    rows = [line.split()[1:] for line in capsys.readouterr().out.splitlines() if "RVM" in line]
    assert_allclose(np.array(rows, float), [demo.AZIMUTHS] * 4, atol=3)
    assert plt.imread(tmp_path / "figure.png").std() > 0.05
