"""Fixtures that all the tests share."""

import os

import jax
import numpy as np
import pytest

from bench.recordings import RECORDINGS

# The tests compile hundreds of programs, and run most of them once.
jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    """Run the test with 64-bit arrays enabled."""
    with jax.enable_x64():
        yield


@pytest.fixture(scope="session")
def recordings():
    """The folder of real recordings, which are not distributed with the project."""
    if not RECORDINGS.is_dir():
        report = pytest.fail if os.environ.get("JAXSBL_REQUIRE_DATA") else pytest.skip
        report(f"the real recordings are not in {RECORDINGS}")
    return RECORDINGS
