"""Finds the user's modules that code may import once it is called, by reading it."""

import ast
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

# These take a module's name.
IMPORTERS = ("import_module", "__import__", "run_module")
# These take a file's path.
FILE_LOADERS = ("spec_from_file_location", "SourceFileLoader", "run_path")


def reachable_files(loaded: Iterable[Path], beside: list[Path], read: Callable[[Path], bytes | None]) -> set[Path]:
    """Every file that the imports of the `loaded` ones lead to, and those.

    `read` gives the source of a file of the user's, and None for any other. A name that is computed may be that of any
    file in `beside`.
    """
    reached: set[Path] = set()
    waiting = list(loaded)
    while waiting:
        path = waiting.pop()
        if path in reached or (source := read(path)) is None:
            continue
        reached.add(path)
        try:
            tree = ast.parse(source)
        except (SyntaxError, ValueError):
            # Importing it will say so, if that ever happens.
            continue
        for node, is_in_function in _walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                waiting += _files_of_statement(node, path)
            elif isinstance(node, ast.Call) and is_in_function:
                waiting += _files_of_call(node, path, beside)
    return reached


def _walk(tree: ast.AST) -> Iterator[tuple[ast.AST, bool]]:
    """Each node that a worker may run, and whether it is in a function."""
    waiting = [(tree, False)]
    while waiting:
        node, is_in_function = waiting.pop()
        yield node, is_in_function
        is_in_function |= isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
        children = node.orelse if isinstance(node, ast.If) and _is_script_guard(node) else ast.iter_child_nodes(node)
        waiting += [(child, is_in_function) for child in children]


def _is_script_guard(node: ast.If) -> bool:
    match node.test:
        case ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]):
            return True
    return False


def _files_of_statement(node: ast.Import | ast.ImportFrom, importer: Path) -> list[Path]:
    names = [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        package = "." * node.level + (f"{node.module}." if node.module else "")
        names = [package + name for name in names]
    return [file for name in names for file in _files_of_module(name, importer)]


def _files_of_call(call: ast.Call, importer: Path, beside: list[Path]) -> list[Path]:
    function = getattr(call.func, "attr", None) or getattr(call.func, "id", None)
    if function in FILE_LOADERS:
        texts = [node.value for node in ast.walk(call) if isinstance(node, ast.Constant)]
        names = [Path(text).name for text in texts if isinstance(text, str) and text.endswith(".py")]
        return [file for file in beside if file.name in names or not names]
    if function not in IMPORTERS:
        return []
    match call.args:
        case [ast.Constant(str(name)), *_] if not name.startswith("."):
            return _files_of_module(name, importer)
        case [ast.JoinedStr([ast.Constant(str(start)), *_]) | ast.BinOp(ast.Constant(str(start)), ast.Add()), *_]:
            if not start.startswith("."):
                prefixes = tuple(f"{folder}/{start.replace('.', '/')}" for folder in _search_folders())
                return [file for file in beside if str(file).startswith(prefixes)]
    return beside


def _files_of_module(name: str, importer: Path) -> list[Path]:
    """Where the module `name`, and each package above it, would be. Leading dots start from the `importer`."""
    parts = name.lstrip(".").split(".")
    level = len(name) - len(name.lstrip("."))
    folders = importer.parents[level - 1 : level] if level else _search_folders()
    stems = [folder.joinpath(*parts[:count]) for folder in folders for count in range(1, len(parts) + 1)]
    return [file for stem in stems for file in (Path(f"{stem}.py"), stem / "__init__.py")]


def _search_folders() -> list[Path]:
    return [Path(folder).absolute() for folder in sys.path]
