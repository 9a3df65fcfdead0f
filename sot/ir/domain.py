"""The sizes that a general plan serves. `csrc/domain.h` checks a key against them."""

from dataclasses import dataclass, field
from typing import Any

from sot.ir.expressions import Expr, evaluate, from_terms, terms_of, variables_in
from sot.ir.formulas import Formulas
from sot.ir.sizes import Size


@dataclass(slots=True)
class Domain:
    origins: list[int] = field(default_factory=list)
    """For each variable, where a key's sizes have its value, apart from a sign."""
    sizes: list[Size] = field(default_factory=list)
    """What each of those sizes must be."""
    conditions: list[Expr] = field(default_factory=list)
    results: list[Expr] = field(default_factory=list)
    """What Python needs of each call, after the variables."""

    def formulas(self) -> Formulas:
        return Formulas(self.conditions)


def solutions(conditions: list[Expr]) -> dict[Expr, Any]:
    """The variables that equations among the conditions determine, in terms of the others.

    Without them in a plan, sizes that must be equal are the same, and their loops can be joined.
    """
    found: dict[Expr, Any] = {}
    memo: dict[Expr, Any] = {}
    for condition in conditions:
        if condition.op == "eq" and (pair := _solved(evaluate(condition, memo))):
            found = {old: evaluate(value, dict([pair])) for old, value in found.items()} | dict(
                [pair]
            )
            memo = dict(found)
    return found


def _solved(equation: Any) -> tuple[Expr, Any] | None:
    if type(equation) is not Expr or equation.args[0].kind is not int or equation.args[1] != 0:
        return None
    terms, choices = terms_of(equation.args[0]), []
    for atoms, factor in terms.items():
        if len(atoms) == abs(factor) == 1 and atoms[0].op == "variable":
            rest = {others: -factor * f for others, f in terms.items() if others is not atoms}
            if atoms[0] not in variables_in(value := from_terms(rest)):
                choices.append(
                    (min(rest.values(), default=0) > 0, atoms[0].args[0], atoms[0], value)
                )
    # A sum is known to be large, and a difference is not.
    return max(choices, key=lambda choice: choice[:2])[2:] if choices else None
