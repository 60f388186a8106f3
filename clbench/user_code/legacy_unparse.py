"""Emulates `ast.unparse` of early Python 3.12 and 3.13 releases, whose output format 1 fingerprints may be based on.

It chose an f-string's quotes regardless of the strings in its replacement fields, as in f'{row['name']}'."""

import ast

from clbench.user_code.source_files import CodeFile
from clbench.utils.digests import compute_json_digest

#: `ast.unparse` escapes these characters in a string, so in its output they can only be masked quotes.
_MASK_QUOTES = str.maketrans("'\"", "\1\2")
_UNMASK_QUOTES = str.maketrans("\1\2", "'\"")


def compute_legacy_digest(file: CodeFile) -> str:
    """Emulates `ast.unparse` of early Python 3.12 and 3.13, which reused an f-string's quotes: f'{row['name']}'."""
    tree = _QuoteMasker().visit(file.parse_without_docstrings())
    return compute_json_digest(ast.unparse(tree).translate(_UNMASK_QUOTES))


class _QuoteMasker(ast.NodeTransformer):
    """Replaces each string in a replacement field with a Name node that holds its source with masked quotes."""

    _depth = 0

    def visit_FormattedValue(self, field: ast.FormattedValue) -> ast.AST:
        self._depth += 1
        field.value = self.visit(field.value)
        self._depth -= 1
        if isinstance(field.format_spec, ast.JoinedStr):
            self._visit_fields(field.format_spec)
        return field

    def visit_JoinedStr(self, string: ast.JoinedStr) -> ast.AST:
        self._visit_fields(string)
        return self._mask_quotes(string)

    def visit_Constant(self, constant: ast.Constant) -> ast.AST:
        return self._mask_quotes(constant) if isinstance(constant.value, str | bytes) else constant

    def _visit_fields(self, string: ast.JoinedStr) -> None:
        for part in string.values:
            if isinstance(part, ast.FormattedValue):
                self.visit(part)

    def _mask_quotes(self, string: ast.expr) -> ast.AST:
        return ast.Name(ast.unparse(string).translate(_MASK_QUOTES)) if self._depth else string
