"""Write a test once and run it in every mode, to show that static equals eager."""

from dy2st.testing.case import Dy2StTestBase
from dy2st.testing.cells import IR_HANDLER_MAP, TO_STATIC_HANDLER_MAP, ToStaticMode
from dy2st.testing.choices import (
    allow_uncompiled,
    disable_test_case,
    set_ir_mode,
    set_to_static_mode,
    test_ast_only,
    test_legacy_and_pir,
    test_legacy_and_pir_api,
    test_legacy_and_pir_exe_and_pir_api,
    test_legacy_only,
    test_pir_api_only,
    test_sot_only,
)
from dy2st.testing.differential import assert_same_as_eager
from dy2st.testing.matrix import Dy2StTestMeta
from dy2st.testing.outcome import Arguments
from sot.flags import IrMode

__all__ = [
    "IR_HANDLER_MAP",
    "TO_STATIC_HANDLER_MAP",
    "Arguments",
    "Dy2StTestBase",
    "Dy2StTestMeta",
    "IrMode",
    "ToStaticMode",
    "allow_uncompiled",
    "assert_same_as_eager",
    "disable_test_case",
    "set_ir_mode",
    "set_to_static_mode",
    "test_ast_only",
    "test_legacy_and_pir",
    "test_legacy_and_pir_api",
    "test_legacy_and_pir_exe_and_pir_api",
    "test_legacy_only",
    "test_pir_api_only",
    "test_sot_only",
]
