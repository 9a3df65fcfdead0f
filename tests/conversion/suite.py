"""The base of the conversion suite, whose tests run in all seven cells."""

import torch

from dy2st.testing import Dy2StTestBase, test_legacy_and_pir_exe_and_pir_api


def draw(*shape, count=3, grad=False, seed=0):
    draws = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=draws).requires_grad_(grad) for _ in range(count)]


def signed(*shape, grad=False):
    """Tensors whose elements are all positive, or all negative: + + - - +."""
    pairs = zip(draw(*shape, count=5), (1, 1, -1, -1, 1), strict=True)
    return [((x.abs() + 0.1) * sign).requires_grad_(grad) for x, sign in pairs]


@test_legacy_and_pir_exe_and_pir_api
class Conversion(Dy2StTestBase):
    def setUp(self):
        self.addCleanup(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(0)

    def assert_converts(self, target, inputs, raises=(), **options):
        """The target agrees with eager, and its graphs ran to their end."""
        __tracebackhide__ = True
        stats = self.assert_same_as_eager(target, inputs, raises=raises, **options)
        records = "\n".join(map(str, stats.records))
        # After a restart the results are eager's, whatever was wrong with the graph.
        assert raises or all(
            record.code not in ("restart", "other-path") for record in stats.records
        ), records
        return stats
