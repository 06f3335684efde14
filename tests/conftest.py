import collections
import gc
import itertools
import logging

import pytest
import torch
from hypothesis import HealthCheck, settings

from benchmarks.warm_torch import cache_export_setup

_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", derandomize=True, max_examples=25, **_COMMON)
settings.register_profile("long", max_examples=1500, print_blob=True, **_COMMON)
settings.load_profile("quick")

torch.set_num_threads(1)  # The tests run in parallel.
logging.getLogger("torch.onnx").setLevel(logging.ERROR)
cache_export_setup()


def pytest_addoption(parser):
    parser.addoption("--whole-sweeps", action="store_true", help="run all cases of each sweep")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "sweep: a slow test of which every third case runs by default"
    )


def pytest_collection_modifyitems(config, items):
    counts = collections.defaultdict(itertools.count)
    if not config.getoption("--whole-sweeps"):
        items[:] = [
            item
            for item in items
            if not item.get_closest_marker("sweep") or next(counts[item.function]) % 3 == 0
        ]


def pytest_collectstart():
    torch.manual_seed(0)  # Tables of cases draw their inputs when their file is imported.


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would walk all that torch and transformers have imported.


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
