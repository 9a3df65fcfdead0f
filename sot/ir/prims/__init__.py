"""The primitives of `IrMode.PRIM`, and VJP rules."""

from sot.ir.prims.registry import register_vjp, vjp
from sot.ops.primitives import PRIMITIVES

__all__ = ["PRIMITIVES", "register_vjp", "vjp"]
