import pytest

from sot import report
from sot.backends.replay import native


@pytest.fixture(autouse=True)
def runtime():
    report.reset()
    native.loader.settle()
    if native.loader.module is None:
        pytest.skip("needs a C++ compiler")
    return native.loader.module
