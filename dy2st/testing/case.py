"""The base class of tests that run on the matrix."""

import unittest
from collections.abc import Callable, Iterable
from typing import Any

from dy2st.testing.cells import ToStaticMode
from dy2st.testing.differential import assert_same_as_eager
from dy2st.testing.matrix import Dy2StTestMeta, cell_of
from sot.flags import IrMode
from sot.report import Stats


class Dy2StTestBase(unittest.TestCase, metaclass=Dy2StTestMeta):
    """A test case whose tests, with their `setUp` and `tearDown`, run once in each cell."""

    @property
    def mode(self) -> ToStaticMode:
        """The mode of the running cell."""
        return cell_of(self).mode

    @property
    def ir(self) -> IrMode:
        """The IR of the running cell."""
        return cell_of(self).ir

    def assert_same_as_eager(
        self, target: Callable[..., Any], inputs: Iterable[Any], **options: Any
    ) -> Stats:
        """The same as the function `dy2st.testing.assert_same_as_eager`."""
        __tracebackhide__ = True
        return assert_same_as_eager(target, inputs, **options)
