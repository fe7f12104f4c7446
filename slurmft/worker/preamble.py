"""Finds the script's preamble: the statements at its top that reach nothing outside the process.

They import, define and assign. Any call might read a file or the clock, or write something, and so
ends the preamble, except for the few below that scripts often have among their imports.
"""

import ast
from collections.abc import Iterator

HARMLESS = frozenset(
    {
        *("logging.getLogger", "warnings.filterwarnings", "warnings.simplefilter"),
        *("os.environ.setdefault", "os.environ.get", "os.getenv"),
        *("sys.path.insert", "sys.path.append", "os.path.abspath", "os.path.dirname"),
        *("os.path.join", "TypeVar", "typing.TypeVar"),
        *("dataclass", "dataclasses.dataclass", "field", "dataclasses.field"),
        *("property", "staticmethod", "classmethod", "abstractmethod", "abc.abstractmethod"),
        *("functools.cache", "functools.lru_cache", "contextlib.contextmanager", "contextmanager"),
        *("torch.no_grad", "slurmft.in_place"),
    }
)
_BLOCKS = ("body", "orelse", "finalbody", "handlers")
_QUIET = (
    *(ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef),
    *(ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Delete, ast.Expr, ast.Pass),
    *(ast.If, ast.Try, ast.ExceptHandler, ast.Assert, ast.Raise),
)
_LOOPS = (ast.comprehension, ast.Starred)  # They may run another object's iterator.


def cut(source: bytes, path: str, stop: str) -> ast.Module:
    """The module, with a call of `stop(path, line)` in place of all that is no part of a preamble.

    That includes the bodies of its functions, which a class or an operator might call.
    """
    module = ast.parse(source, path)

    def stopping(node: ast.AST) -> ast.stmt:
        line = getattr(node, "lineno", 0)
        return ast.parse(f"{stop}({path!r}, {line})").body[0]

    def trim(node: ast.AST) -> None:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            node.body = [stopping(node)]
            return
        for name in _BLOCKS:
            block = getattr(node, name, [])
            for place, inner in enumerate(block):
                if isinstance(inner, ast.ExceptHandler) or _is_quiet(inner):
                    trim(inner)
                else:
                    block[place] = stopping(inner)

    trim(module)
    return module


def _is_quiet(statement: ast.AST) -> bool:
    """This leaves out the statements inside it."""
    if not isinstance(statement, _QUIET) or not all(
        map(_is_quiet, getattr(statement, "handlers", []))
    ):
        return False
    parts = list(_expressions(statement))
    called = [part.func for part in parts if isinstance(part, ast.Call)]
    called += [d for d in getattr(statement, "decorator_list", []) if not isinstance(d, ast.Call)]
    loops = any(isinstance(part, _LOOPS) for part in parts)
    return not loops and HARMLESS.issuperset(map(ast.unparse, called))


def _expressions(statement: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(statement):
        if not isinstance(child, ast.stmt | ast.ExceptHandler):
            yield from ast.walk(child)
