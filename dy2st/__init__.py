"""Trace eager PyTorch code into static graphs, and replay them."""

from dy2st.api import enable_to_static, ignore_module, not_to_static, to_static
from dy2st.input_spec import InputSpec

__all__ = ["InputSpec", "enable_to_static", "ignore_module", "not_to_static", "to_static"]
