import pytest

from sot.ir.checks import CheckFailed, check


def test_an_equal_value_passes():
    check((1, 2), (1, 2))


@pytest.mark.parametrize("value", [2, True, 1.0])
def test_another_value_or_type_fails(value):
    with pytest.raises(CheckFailed, match="expected 1, found"):
        check(value, 1)
