"""The syntax that can be translated. Dead code is held to it too, since a `yield` or `global` acts from anywhere."""

import ast
import re
import threading
import warnings

MAX_CHARACTERS = 20_000

_NODES = (
    *(ast.Return, ast.Assign, ast.AugAssign, ast.AnnAssign, ast.If, ast.For, ast.Break, ast.Continue, ast.Pass),
    *(ast.Assert, ast.Raise, ast.Expr, ast.Constant, ast.Name, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare),
    *(ast.IfExp, ast.Call, ast.Tuple, ast.List, ast.expr_context, ast.boolop, ast.cmpop, ast.USub, ast.UAdd, ast.Not),
    *(ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Mod, ast.Pow),
)
_AT_TOP = (ast.Assign, ast.AnnAssign, ast.Assert, ast.Raise, ast.Expr, ast.Pass)
_ANNOTATIONS = {"int", "bool", "None", "int | None", "bool | None"}
_OTHER_ENCODING = re.compile(r"(?:[^\r\n]*(?:\r\n?|\n))?[ \t\f]*#[^\r\n]*?coding[:=][ \t]*+(?!(?i:utf-?8|ascii)\s)")
_PARSING = threading.Lock()  # `catch_warnings` is not safe across threads, nor is the parser before Python 3.11.8
_WORDS = {
    "Div": "`/`, which gives a float,",
    "FunctionDef": "a nested function",
    "ImportFrom": "`import`",
    "ClassDef": "`class`",
    "keyword": "a keyword argument",
}


class Untranslatable(Exception):
    def __init__(self, line: int, reason: str) -> None:
        super().__init__(f"line {line}: {reason}".encode(errors="replace").decode()[:500])


def parse(source: str) -> list[ast.stmt]:
    """Parse a file, and check that all of it can be translated. Returns the statements that run on import."""
    if len(source) > MAX_CHARACTERS:
        raise Untranslatable(1, f"it has over {MAX_CHARACTERS:,} characters")
    if _OTHER_ENCODING.match(source):  # in UTF-7, a comment can hold a new line and code
        raise Untranslatable(1, "it declares an encoding other than UTF-8")
    try:
        with _PARSING, warnings.catch_warnings(action="ignore"):
            compile(source, "solution.py", "exec", dont_inherit=True)  # never run: it finds what the parser lets by
            body = [node for node in ast.parse(source).body if not _is_main_guard(node)]
        for node in body:
            _check_top(node)
    except (SyntaxError, ValueError) as error:
        line = getattr(error, "lineno", None) or 1
        reason = getattr(error, "msg", error)
        raise Untranslatable(line, f"not valid Python: {reason}") from None
    except (RecursionError, MemoryError):
        raise Untranslatable(1, "it is nested too deeply") from None
    return body


def _is_main_guard(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and not node.orelse and ast.unparse(node.test) == "__name__ == '__main__'"


def _check_top(node: ast.stmt) -> None:
    if not isinstance(node, ast.FunctionDef):
        _check(node, node.lineno)
        if not isinstance(node, _AT_TOP):
            raise Untranslatable(node.lineno, "branches and loops are translated only inside a function")
        return
    arguments = node.args
    if node.decorator_list or getattr(node, "type_params", None):
        raise Untranslatable(node.lineno, "decorators and type parameters are not translated")
    if arguments.vararg or arguments.kwarg or arguments.kwonlyargs or arguments.defaults:
        raise Untranslatable(node.lineno, "only plain positional parameters, with no defaults, are translated")
    _check_name(node.name, node.lineno)
    for annotation in [node.returns, *(parameter.annotation for parameter in parameters(node))]:
        _check_annotation(annotation)
    for statement in node.body:
        _check(statement, statement.lineno)


def parameters(function: ast.FunctionDef) -> list[ast.arg]:
    return [*function.args.posonlyargs, *function.args.args]


def _check_name(name: str, line: int) -> None:
    # `__builtins__` and `__name__` would change what other code means, and `int` what an annotation does.
    if name.startswith("__") or name in ("int", "bool"):
        raise Untranslatable(line, f"`{name}` may not be defined")


def _check_annotation(node: ast.expr | None) -> None:
    if node and ast.unparse(node) not in _ANNOTATIONS:  # Python evaluates it
        raise Untranslatable(node.lineno, "an annotation may name only int, bool and None")


def _check(node: ast.AST, line: int) -> None:
    line = getattr(node, "lineno", line)
    if not isinstance(node, _NODES):
        kind = type(node).__name__
        what = _WORDS.get(kind, f"`{kind.lower()}`")
        raise Untranslatable(line, f"{what} is not translated")
    children: list[ast.AST | None] = list(ast.iter_child_nodes(node))
    match node:
        case ast.Expr(value=ast.Constant()):
            return
        case ast.Constant(value=value) if not (value is None or isinstance(value, int)):
            raise Untranslatable(line, f"a {type(value).__name__} is not translated, only int, bool and None")
        case ast.Name(id=name, ctx=ast.Store()):
            _check_name(name, line)
        case ast.AnnAssign(target=target, annotation=annotation, value=assigned):
            _check_annotation(annotation)
            children = [target, assigned]
        case ast.Raise() | ast.Assert():
            # What is raised runs only once the function has failed, so it may be anything that leaves the scope alone.
            if any(isinstance(inner, ast.Yield | ast.YieldFrom | ast.NamedExpr) for inner in ast.walk(node)):
                raise Untranslatable(line, "`yield` and `:=` are not translated")
            children = [getattr(node, "test", None)]
    for child in filter(None, children):
        _check(child, line)
