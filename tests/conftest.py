"""Compiling is most of the suite's time, so tests share a few shapes wherever they can."""

import os
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def toy():
    """200 × 3, with a real target `y`, classes `c` and `k`, and weights `s`; all read-only."""
    random = np.random.default_rng(0)
    X = random.normal(size=(200, 3))
    z = X @ [1.0, -2, 0.5]
    y = z + 0.1 * random.normal(size=200)
    c = (random.random(200) < 1 / (1 + np.exp(-z))).astype(int)
    s = random.integers(0, 4, 200).astype(float)
    k = (X + random.gumbel(size=X.shape)).argmax(1)
    for array in (X, y, c, s, k):
        array.flags.writeable = False
    return SimpleNamespace(X=X, y=y, c=c, s=s, k=k)


@pytest.fixture(scope="session")
def data_folder():
    if "JAXERM_DATA" not in os.environ:
        pytest.skip("set JAXERM_DATA to the folder of public data sets (see docs/development.md)")
    return Path(os.environ["JAXERM_DATA"])


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def compilations():
    """A list that grows by one for each program compiled."""
    seen = []

    def note(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(note)
    yield seen
    jax.monitoring.unregister_event_duration_listener(note)
