"""Brackets a long sum, such as that of an index's members, which would be nested as deeply as it is long."""

import ast
from functools import reduce

TERMS_MAX = 128
"""Shorter sums are added from left to right."""
GROUP_TERMS = 32

_Term = tuple[bool, ast.expr]
"""Whether it is subtracted, and what."""


def bracket_long_sums(tree: ast.AST) -> None:
    pending = [tree]
    while pending:
        node = pending.pop()
        if not _is_sum(node):
            pending += ast.iter_child_nodes(node)
            continue
        assert isinstance(node, ast.BinOp)
        terms = _terms_of(node)
        pending += (x for _, x in terms)
        if len(terms) > TERMS_MAX:
            while len(terms) > GROUP_TERMS:
                terms = [_added(terms[at : at + GROUP_TERMS]) for at in range(0, len(terms), GROUP_TERMS)]
            vars(node).update(vars(_added(terms)[1]))


def _is_sum(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub)


def _terms_of(node: ast.expr) -> list[_Term]:
    terms = []
    while _is_sum(node):
        assert isinstance(node, ast.BinOp)
        terms.append((isinstance(node.op, ast.Sub), node.right))
        node = node.left
    return [(False, node), *reversed(terms)]


def _added(terms: list[_Term]) -> _Term:
    """They take the sign of the first."""
    (is_subtracted, first), *others = terms

    def add(total: ast.expr, term: _Term) -> ast.expr:
        op = ast.Add() if term[0] == is_subtracted else ast.Sub()
        return ast.copy_location(ast.BinOp(total, op, term[1]), term[1])

    return is_subtracted, reduce(add, others, first)
