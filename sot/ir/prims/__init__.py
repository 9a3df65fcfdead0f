"""The primitives of `IrMode.PRIM`, what decomposes into them, and their VJP rules."""

from sot.ir.prims import rules
from sot.ir.prims.primitives import PRIMITIVES
from sot.ir.prims.registry import RULES, Rule, has_rule, register_vjp, vjp

__all__ = ["PRIMITIVES", "has_rule", "register_vjp", "vjp"]

RULES.update({op: Rule(formulas, built_in=True) for op, formulas in rules.FORMULAS.items()})
