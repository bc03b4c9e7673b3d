"""Every error that reaches the user has a code."""

import ast
import re

from tests.helpers import ROOT

ERRORS = {"UserError", "RunError", "Uncertifiable"}


def errors_built():
    """Yield the place of each call that builds an error, and the expression that it gives as the code, or None."""
    for path in sorted((ROOT / "ccl_dist").rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in ERRORS:
                codes = node.args[1:] or [keyword.value for keyword in node.keywords if keyword.arg == "code"]
                yield f"{path.relative_to(ROOT)}:{node.lineno}", next(iter(codes), None)


def is_a_code(expression):
    """A code is spelt out in lower-case words, or handed on from another error."""
    if isinstance(expression, ast.Constant):
        return isinstance(expression.value, str) and re.fullmatch("[a-z]+(-[a-z]+)*", expression.value)
    return isinstance(expression, ast.Attribute) and expression.attr == "code"


def test_every_error_is_built_with_a_code():
    errors = dict(errors_built())
    assert errors
    assert [place for place, expression in errors.items() if not is_a_code(expression)] == []
