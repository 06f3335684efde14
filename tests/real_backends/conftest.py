"""These tests need the backends that `make test-backends` sets up."""

import os

import pytest

from scripts.real_backends import Arm64, Shaders, Web


@pytest.fixture(autouse=True, scope="session")
def _is_set_up():
    if "REAL_BACKENDS_ARE_SET_UP" not in os.environ:
        pytest.skip("`make test-backends` sets up ARM64 and the browsers, and runs these.")


def _opened(backend):
    @pytest.fixture(scope="session")
    def fixture(_is_set_up):
        with backend() as process:
            yield process

    return fixture


arm64, shaders, web = map(_opened, (Arm64, Shaders, Web))
