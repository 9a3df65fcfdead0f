"""Trace eager PyTorch code into static graphs, and replay them."""

from dy2st.api import enable_to_static, ignore_module, not_to_static, to_static
from dy2st.ast_mode.convert import set_code_level
from dy2st.input_spec import InputSpec
from dy2st.programs import ConcreteProgram
from sot.whole.errors import WholeGraphError
from sot.whole.flag import sot_mode_guard

__all__ = [
    "ConcreteProgram",
    "InputSpec",
    "WholeGraphError",
    "enable_to_static",
    "ignore_module",
    "not_to_static",
    "set_code_level",
    "sot_mode_guard",
    "to_static",
]
