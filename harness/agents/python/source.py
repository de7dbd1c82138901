"""Read what a Python file imports and which files it names, without running it."""

import ast
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

# After a statement like these, an import may not do what it would have done before.
_AFFECTS_IMPORTS = re.compile(
    r"environ\[[^]]*\] =|environ\.(update|setdefault|pop)\(|putenv\(|sys\.modules|monkey_?\.?patch"
)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class Import:
    module: str
    name: str = ""  # the b of `from a import b`
    level: int = 0  # the dots of a relative import


@dataclass
class Source:
    imports: list[Import] = field(default_factory=list)
    """All of them, wherever they stand."""
    first_imports: list[Import] = field(default_factory=list)
    """Those that always run when the file does, up to the first statement that affects imports."""
    affects_imports: bool = False
    literals: set[str] = field(default_factory=set)
    """Its strings and integers. In an f-string, * stands for each value."""
    keys: set[str] = field(default_factory=set)
    """The literals that it uses only as keys or in comparisons, which thus name no file."""
    read: set[str] = field(default_factory=set)
    """The paths that it reads, as it spells them."""
    written: set[str] = field(default_factory=set)


def read_source(text: str | bytes) -> Source:
    """Describe a file. One that does not parse is empty here: its agent will report the error."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
    except (SyntaxError, ValueError):
        return Source()
    source = Source()
    for statement in _always_run(tree.body):
        source.first_imports += _imports(statement)
        if not isinstance(statement, _FUNCTIONS) and _AFFECTS_IMPORTS.search(ast.unparse(statement)):
            source.affects_imports = True
            break

    nodes = list(ast.walk(tree))
    source.imports = [found for node in nodes for found in _imports(node)]
    _collect_literals(nodes, source)
    _collect_paths(nodes, source)
    return source


def _always_run(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in statements:
        is_main_guard = isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"
        if isinstance(statement, ast.Try) or (isinstance(statement, ast.If) and is_main_guard):
            yield from _always_run(statement.body)
        else:
            yield statement


def _imports(node: ast.AST) -> list[Import]:
    match node:
        case ast.Import(names=aliases):
            return [Import(alias.name) for alias in aliases]
        case ast.ImportFrom(module=module, names=aliases, level=level):
            return [Import(module or "", alias.name, level) for alias in aliases]
        case ast.Call(func=ast.Attribute(attr="import_module") | ast.Name(id="import_module"), args=[first, *_]):
            return [Import(name)] if (name := _text(first)) and re.fullmatch(r"\w[\w.]*", name) else []
    return []


def _text(node: ast.AST) -> str | None:
    match node:
        case ast.Constant(value=str(value) | int(value)):
            return str(value)
        case ast.JoinedStr(values=parts):
            return "".join(_text(part) or "*" for part in parts)
    return None


def _collect_literals(nodes: list[ast.AST], source: Source) -> None:
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    keys: set[ast.AST | None] = set()
    for node in nodes:
        match node:
            case ast.Subscript(slice=key) | ast.Call(func=ast.Attribute(attr="get"), args=[key, *_]):
                keys.add(key)
            case ast.Dict():
                keys.update(node.keys)
            case ast.Compare():
                keys.update([node.left, *node.comparators])
    texts = {node: text for node in nodes if node not in docstrings and (text := _text(node))}
    source.literals = set(texts.values())
    source.keys = source.literals - {text for node, text in texts.items() if node not in keys}


def _collect_paths(nodes: list[ast.AST], source: Source) -> None:
    assigned: dict[str, str] = {}

    def path(node: ast.AST) -> str | None:
        """Give the literal that a path begins with, as in Path("prompts") / name."""
        match node:
            case ast.Name(id=name):
                return assigned.get(name)
            case ast.BinOp(left=start):
                return path(start)
            case ast.Call(func=ast.Name(id="Path") | ast.Attribute(attr="Path" | "join"), args=[start, *_]):
                return path(start)
        return _text(node)

    for node in nodes:
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=value) if found := path(value):
                assigned[name] = found
                continue
            case ast.Call(func=ast.Name(id="open"), args=[target, *modes]):
                writes = _opens_to_write(modes, node.keywords)
            case ast.Call(func=ast.Attribute(value=target, attr="open"), args=modes):
                writes = _opens_to_write(modes, node.keywords)
            case ast.Call(func=ast.Attribute(value=target, attr="read_text" | "read_bytes" | "glob" | "iterdir")):
                writes = False
            case ast.Call(func=ast.Attribute(value=target, attr="write_text" | "write_bytes" | "mkdir")):
                writes = True
            case _:
                continue
        if found := path(target):
            (source.written if writes else source.read).add(found)


def _opens_to_write(arguments: list[ast.expr], keywords: list[ast.keyword]) -> bool:
    modes = [*arguments[:1], *(keyword.value for keyword in keywords if keyword.arg == "mode")]
    return any(_text(mode) not in ("r", "rb", "rt") for mode in modes)
