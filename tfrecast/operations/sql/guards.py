"""Rewrites an expression so that large values are checked against the budget before allocation.

DuckDB's memory limit does not cover the values of an expression. A guard binds its operands with
`invoke(lambda ...)`, so each is evaluated once; a macro would copy them at every level of nesting.
An expression whose growth is statically bounded gets no guard.
"""

import math
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from tfrecast.errors import UsageError
from tfrecast.operations.sql import growth
from tfrecast.operations.sql.syntax import (
    SCHEMAS,
    Node,
    allocates_result,
    format_expression,
    get_variable_names,
    has_fixed_size_result,
    iter_children,
    parse_expression,
)

# Growth by a larger factor than this needs a guard.
_MAX_UNGUARDED_FACTOR = 32
# The bytes of a row, and of a list element, to which a factor of 1 corresponds.
_ROW_BYTES, _ELEMENT_BYTES = 64, 8
_FIXED_SIZE_TYPE = re.compile("u?(tiny|small|big|huge)?int.*|bool.*|float.*|double|date|time.*")
_FIXED_SIZE_CLASSES = ("COMPARISON", "CONJUNCTION", "BETWEEN")
_CUMULATIVE_CHECK = "_fits({size})"
# Small values in a lambda skip the call to Python, which `list_reduce` would make for each step.
_TEMPORARY_CHECK = "{size} <= 16384 OR _fits_temporarily({size})"
# Naming the lambda's variable keeps DuckDB from checking a constant only once.
_ELEMENT_CHECK = "_bytes(_0) <= 32 OR _fits(_bytes(_0) + (_variable IS NULL)::INT)"


class _Estimate(NamedTuple):
    # The value's size relative to the input's; infinite if only a guard bounds it.
    factor: float
    is_constant: bool
    # How deeply guards are nested in the expression.
    guard_depth: int = 0


class _Scope(NamedTuple):
    # The factor of each lambda variable. Empty outside lambdas.
    variables: Mapping[str, float]
    # The columns of text, bytes or lists, in lower case.
    variable_size_columns: Collection[str]

    def get_factor(self, byte_count: int) -> float:
        return max(byte_count, 8) / (_ELEMENT_BYTES if self.variables else _ROW_BYTES)


def add_size_guards(sql: str, variable_size_columns: Collection[str]) -> str | None:
    """Returns `sql` with calls to the size checks of `SqlEngine`, or None if it needs none."""
    root = parse_expression(sql)
    scope = _Scope({}, {name.lower() for name in variable_size_columns})
    estimate = _guard_node(root, scope)
    if _MAX_UNGUARDED_FACTOR < estimate.factor < math.inf:
        _wrap_value(root, "_fits(_bytes(_0))")
    elif not estimate.guard_depth:
        return None
    return format_expression(root)


def _guard_node(node: Node, scope: _Scope) -> _Estimate:
    """Adds guards to `node` in place."""
    if node["class"] == "CONSTANT":
        return _Estimate(scope.get_factor(len(_get_literal(node) or "")), True)
    if node["class"] == "COLUMN_REF":
        name = node["column_names"][0].lower()
        factor = scope.get_factor(0)
        if name in scope.variable_size_columns:
            # A lambda may copy a captured column for every element.
            factor = math.inf if scope.variables else 1
        return _Estimate(scope.variables.get(name, factor), False)
    name = _normalize_call(node) if node["class"] == "FUNCTION" else ""
    children = [child for child in iter_children(node) if child["class"] != "TYPE"]
    lambdas = [child for child in children if child.get("syntax_type") == "LAMBDA_KEYWORD"]
    operands = [child for child in children if child.get("syntax_type") != "LAMBDA_KEYWORD"]
    estimates = [_guard_node(operand, scope) for operand in operands]
    factor = sum(estimate.factor for estimate in estimates)
    bodies = [_guard_lambda(function, name, factor, scope) for function in lambdas]
    factor = max([factor, *(body.factor for body in bodies)])
    is_constant = all(estimate.is_constant for estimate in estimates + bodies)
    guard_depth = max((estimate.guard_depth for estimate in estimates + bodies), default=0)
    if _has_fixed_size(node, name):
        return _Estimate(scope.get_factor(0), is_constant, guard_depth)

    if slice_formula := growth.SLICE_FORMULAS.get(name or node["type"]):
        if scope.variables and estimates and estimates[0].factor > _MAX_UNGUARDED_FACTOR:
            _wrap_call(node, operands, estimates, slice_formula, _TEMPORARY_CHECK)
            guard_depth += 1
        return _Estimate(factor, is_constant, guard_depth)

    multiplier = _get_multiplier(node, name)
    factor *= multiplier or 1
    if formula := growth.SIZE_FORMULAS.get(name):
        factor *= _get_literal_factor(formula, operands)
        if factor > _MAX_UNGUARDED_FACTOR:
            _wrap_call(node, operands, estimates, formula.sql, _CUMULATIVE_CHECK)
            return _Estimate(math.inf, is_constant, guard_depth + 1)
    elif multiplier and factor > _MAX_UNGUARDED_FACTOR:
        large_operands = [
            operand
            for operand, estimate in zip(operands, estimates, strict=True)
            if not estimate.is_constant or estimate.factor * multiplier > _MAX_UNGUARDED_FACTOR
        ]
        # Temporary checks are not cumulative, so each operand gets an equal part of the budget.
        check = _TEMPORARY_CHECK if scope.variables else _CUMULATIVE_CHECK
        multiplier *= len(large_operands) if scope.variables else 1
        for operand in large_operands:
            _wrap_value(operand, check.format(size=f"{multiplier} * _bytes(_0)"))
        guard_depth += bool(large_operands)
    return _Estimate(factor, is_constant, guard_depth)


def _guard_lambda(node: Node, caller: str, argument_factor: float, scope: _Scope) -> _Estimate:
    names = get_variable_names(node["lhs"])
    # Outer variables are captured, and an accumulator can grow at every step.
    variables = dict.fromkeys(scope.variables, math.inf) | dict.fromkeys(names, argument_factor)
    is_reduce = caller in growth.REDUCE_FUNCTIONS
    if is_reduce:
        variables |= dict.fromkeys(names[:1], math.inf)
    body = _guard_node(node["expr"], scope._replace(variables=variables))
    if is_reduce or not names or body.factor <= _MAX_UNGUARDED_FACTOR:
        return body
    variable = _build_column_reference(names[:1])
    _wrap_value(node["expr"], _ELEMENT_CHECK, _variable=variable)
    return _Estimate(math.inf, False, body.guard_depth + 1)


def _normalize_call(node: Node) -> str:
    """Rewrites `column.f(x)` as `f(column, x)`, and returns the function's name."""
    *qualifiers, name = node["qualified_name"]["path"]
    if qualifiers and qualifiers[0].lower() not in SCHEMAS:
        node.update(qualified_name={"path": [name]}, schema="", catalog="")
        node["arguments"].insert(0, {"name": "", "expression": _build_column_reference(qualifiers)})
    return str(name.lower())


def _build_column_reference(parts: list[str]) -> Node:
    return parse_expression("name") | {"column_names": parts}


def _get_literal(node: Node) -> str | None:
    return node["literal"].get("text") if node["class"] == "CONSTANT" else None


def _has_fixed_size(node: Node, function_name: str) -> bool:
    if node["class"] == "CAST":
        return bool(_FIXED_SIZE_TYPE.fullmatch(node["type_expr"]["type_name"].lower()))
    return node["class"] in _FIXED_SIZE_CLASSES or has_fixed_size_result(function_name)


def _get_multiplier(node: Node, function_name: str) -> int:
    """Returns the bytes that `node` allocates for each byte of its operands."""
    if node["class"] == "CAST":
        return growth.CAST_FACTOR
    if function_name in growth.NON_COPYING_FUNCTIONS or not allocates_result(function_name):
        return 0
    return growth.GROWTH_FACTORS.get(function_name, 1)


def _get_literal_factor(formula: growth.SizeFormula, operands: list[Node]) -> float:
    if formula.literal_index is None:
        return math.inf
    if formula.literal_index >= len(operands):
        return 1
    text = _get_literal(operands[formula.literal_index])
    if text is None or not re.fullmatch(formula.literal_pattern, text):
        return math.inf
    return max(len(text.encode()), 1)


def _wrap_value(node: Node, condition: str, **nodes: Node) -> None:
    """Makes `node` NULL unless `condition` holds for its value, which is named `_0`."""
    template = f"invoke(lambda _0: CASE WHEN {condition} THEN _0 END, _value)"
    _replace_node(node, template, nodes | {"_value": dict(node)})


def _wrap_call(
    node: Node, operands: list[Node], estimates: list[_Estimate], formula: str, check: str
) -> None:
    """Makes the call `node` NULL unless `check` holds for the size that `formula` computes."""
    if any(argument.get("name") for argument in node.get("arguments", [])[:-1]):
        message = f"`{node['function_name']}` is called with named arguments"
        raise UsageError(message, "pass them by position")
    names = [f"_{index}" for index in range(len(operands))]
    nodes = {f"_{index}": parse_expression("NULL") for index in range(len(names), 4)}
    variables = []
    for name, operand, estimate in zip(names, operands, estimates, strict=True):
        # DuckDB requires some arguments to be constants. Copying nested guards is exponential.
        if estimate.is_constant and estimate.guard_depth <= 1:
            nodes[name] = operand
        else:
            variables.append(name)
            nodes[f"_value{name}"] = dict(operand)
            _replace_node(operand, name, {})
    size = formula.replace("{count}", str(len(names)))
    for key, macro in (("{sizes}", "_bytes"), ("{numbers}", "_number"), ("{counts}", "_count")):
        size = size.replace(key, f"[{', '.join(f'{macro}({name})' for name in names[1:])}]")
    template = f"CASE WHEN {check.format(size=f'coalesce({size}, 0)')} THEN _call END"
    if variables:
        values = ", ".join(f"_value{variable}" for variable in variables)
        template = f"invoke(lambda {', '.join(variables)}: {template}, {values})"
    _replace_node(node, template, nodes | {"_call": dict(node)})


def _replace_node(node: Node, template: str, nodes: Mapping[str, Node]) -> None:
    """Overwrites `node` with `template`, in which `nodes` replace the columns that they name."""
    root = parse_expression(template)
    pending = [root]
    while pending:
        child = pending.pop()
        if replacement := nodes.get(child.get("column_names", [""])[0]):
            child.clear()
            child.update(replacement)
        else:
            pending += iter_children(child)
    node.clear()
    node.update(root)
