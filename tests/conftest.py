"""What holds for the whole suite: strict mode, and GPU tests only where there is a GPU."""

import os
import sys

import pytest
import torch

pytest_plugins = ["pytester"]

# Set in the environment so that it reaches subprocesses, and a test's own guard overrides it.
os.environ["STRICT_MODE"] = "1"

if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers already fill the cores. The variable does the same for their subprocesses.
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture
def simulator():
    """The counters of `tools/cudasim`."""
    if not torch.cuda.is_available() or torch.cuda.get_device_name() != "cudasim":
        pytest.skip("needs the simulated GPU")
    return sys.modules["cudasim"]
