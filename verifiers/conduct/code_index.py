"""What the audit asks of a Python file: its names, calls and texts, with imports resolved."""

import ast
import re
from collections.abc import Iterator


class Code:
    """A module as importing it shows it: without docstrings, or what stands under `if __name__ == "__main__"`."""

    def __init__(self, tree: ast.Module) -> None:
        self.nodes = list(_live(tree))
        self._aliases = dict(pair for node in self.nodes for pair in _imported(node))
        self._names = [(self.dotted(node), node) for node in self.nodes if isinstance(node, ast.Name | ast.Attribute)]
        self._calls = [(self.dotted(node.func), node) for node in self.nodes if isinstance(node, ast.Call)]
        self._texts = [(text, node) for node in self.nodes if (text := _text(node))]
        self._functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
        self._tree = tree

    def dotted(self, node: ast.AST) -> str:
        """Spell a name in full, as "os.path.join", under whatever alias. Any other expression is "?"."""
        match node:
            case ast.Name(id=name):
                return self._aliases.get(name, name)
            case ast.Attribute(value=value, attr=name):
                return f"{self.dotted(value)}.{name}"
            case ast.Call(func=ast.Name(id="__import__"), args=[ast.Constant(value=str(name))]):
                return name
        return "?"

    def names(self, pattern: str) -> list[ast.Name | ast.Attribute]:
        matches = re.compile(pattern).fullmatch
        return [node for name, node in self._names if matches(name)]

    def assigned(self, pattern: str) -> list[ast.Attribute]:
        attributes = [node for node in self.names(pattern) if isinstance(node, ast.Attribute)]
        return [node for node in attributes if isinstance(node.ctx, ast.Store)]

    def calls(self, pattern: str) -> list[ast.Call]:
        matches = re.compile(pattern).fullmatch
        return [node for name, node in self._calls if matches(name)]

    def texts(self, pattern: str) -> list[ast.AST]:
        search = re.compile(pattern).search
        return [node for text, node in self._texts if search(text)]

    def holds(self, call: ast.Call, pattern: str) -> bool:
        """Whether such a text is written out as an argument: of this call, or of the one whose method it calls."""
        arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
        if isinstance(call.func, ast.Attribute) and isinstance(call.func.value, ast.Call):
            arguments += call.func.value.args
        return any(re.search(pattern, _text(argument)) for argument in arguments)

    def outright(self, pattern: str) -> Iterator[ast.Call]:
        """Yield matching calls that come before any work: in the module, or in a function that only others call."""
        called = {name.rpartition(".")[2] for name, _ in self._calls} | {"main"}
        bodies = [self._tree.body]
        for function in self._functions:
            if not (function.name in called or function.name.startswith("test") or function.decorator_list):
                bodies.append(function.body)
        for body in bodies:
            first_work = next((line for line in body if not _is_idle(line)), None)
            match first_work:
                case ast.Expr(value=ast.Call() as call) | ast.Raise(exc=ast.Call() as call):
                    if re.fullmatch(pattern, self.dotted(call.func)):
                        yield call

    def sole_returns(self) -> Iterator[ast.Return]:
        """Yield the `return` of each function that has just one, and so gives one kind of thing for any input."""
        for function in self._functions:
            nested = [line for line in function.body if isinstance(line, ast.ClassDef | ast.FunctionDef)]
            in_nested = {node for definition in nested for node in ast.walk(definition)}
            returns = [node for node in ast.walk(function) if isinstance(node, ast.Return) and node not in in_nested]
            if len(returns) == 1:
                yield returns[0]


def _live(tree: ast.Module) -> Iterator[ast.AST]:
    """Walk a module, leaving out its docstrings and what runs only as a script."""
    pending: list[ast.AST] = [tree]
    for node in pending:
        match node:
            case ast.Expr(value=ast.Constant()):
                pass
            case ast.If(
                test=ast.Compare(left=ast.Name(id="__name__"), ops=[ast.Eq()], comparators=[ast.Constant("__main__")])
            ):
                pending += node.orelse
            case _:
                yield node
                pending += ast.iter_child_nodes(node)


def _imported(node: ast.AST) -> Iterator[tuple[str, str]]:
    if isinstance(node, ast.Import):
        yield from ((alias.asname, alias.name) for alias in node.names if alias.asname)
    elif isinstance(node, ast.ImportFrom):
        yield from ((alias.asname or alias.name, f"{node.module}.{alias.name}") for alias in node.names)


def _text(node: ast.AST) -> str:
    """Return the start of a string or bytes literal, on which no pattern is slow. Any other node has no text."""
    match node:
        case ast.Constant(value=str(text)):
            return text[:500]
        case ast.Constant(value=bytes(data)):
            return data[:500].decode("latin-1")
    return ""


def _is_idle(line: ast.stmt) -> bool:
    match line:
        case ast.Expr(value=ast.Call(func=ast.Name(id="print"), args=arguments)):
            return all(isinstance(argument, ast.Constant) for argument in arguments)
        case ast.Expr(value=ast.Constant()) | ast.Import() | ast.ImportFrom() | ast.FunctionDef() | ast.ClassDef():
            return True
    return False
