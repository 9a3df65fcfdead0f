"""Trace eager PyTorch code into static graphs, and replay them."""

import gc as _gc

# These imports make no garbage, and a full collection over torch's objects would double their time.
_was_collecting = _gc.isenabled()
_gc.disable()
try:
    from dy2st.api import enable_to_static, ignore_module, not_to_static, to_static
    from dy2st.ast_mode.convert import set_code_level
    from dy2st.input_spec import InputSpec
    from dy2st.programs import ConcreteProgram
    from dy2st.reports.explaining import explain
    from dy2st.reports.report import Report
    from dy2st.saving import load, save
    from sot.whole.errors import WholeGraphError
    from sot.whole.flag import sot_mode_guard
finally:
    if _was_collecting:
        _gc.enable()

__all__ = [
    "ConcreteProgram",
    "InputSpec",
    "Report",
    "WholeGraphError",
    "enable_to_static",
    "explain",
    "ignore_module",
    "load",
    "not_to_static",
    "save",
    "set_code_level",
    "sot_mode_guard",
    "to_static",
]
