"""A replayed forward and its backward are eager's, on every driver."""

import pytest
from training_scenarios import SCENARIOS, check


@pytest.mark.parametrize("name", SCENARIOS)
def test_same_as_eager(rig, name):
    check(SCENARIOS[name], rig)
