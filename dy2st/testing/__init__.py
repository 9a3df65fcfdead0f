"""Write a test once and run it in every mode, to show that static equals eager."""

from dy2st.testing.case import Dy2StTestBase
from dy2st.testing.matrix import Dy2StTestMeta, ToStaticMode, set_to_static_mode

__all__ = ["Dy2StTestBase", "Dy2StTestMeta", "ToStaticMode", "set_to_static_mode"]
