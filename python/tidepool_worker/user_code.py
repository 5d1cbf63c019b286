"""Imports the user's code as it was when the run started, and calls it."""

import ast
import asyncio
import hashlib
import importlib
import importlib.util
import inspect
import linecache
import sys
from collections.abc import Awaitable, Callable, Iterable
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, Protocol

from tidepool_worker.later_imports import reachable_files
from tidepool_worker.protocol import MistakeError, UserValue, forks_end_here

MAX_SIBLING_BYTES = 1 << 20
LOOP = asyncio.new_event_loop()


class Code(Protocol):
    """The user's functions and classes, by name."""

    name: str

    def describe(self) -> dict[str, object]:
        """At least the `checksum` of their sources."""

    def get(self, name: str) -> UserValue: ...

    def has(self, name: str) -> bool: ...

    def own_callables(self) -> dict[str, Any]: ...


class UserCode:
    """A file or an installed module. The first worker reads its sources, and later ones are given those as `frozen`."""

    def __init__(self, file: str | None, module: str | None, frozen: dict[str, str] | None) -> None:
        self.name = file or module or ""
        self.sources = frozen or {}
        self.imported: list[str] = []
        self.path = Path(file) if file else _find_module(self.name)
        # What lies below this counts as part of the code: the file's folder, or the module's top package.
        packages = (folder for folder in self.path.parents if folder.name == self.name.partition(".")[0])
        self.root = self.path.parent if file else next(packages, self.path.parent)
        self._intercept_imports()
        self.module = self._import_file() if file else importlib.import_module(self.name)
        asyncio.set_event_loop(LOOP)
        if frozen is None:
            # A function may import these only once it is called.
            for sibling in filter(self._is_own, _modules_in(self.root)):
                if sibling.is_file() and sibling.stat().st_size <= MAX_SIBLING_BYTES:
                    self.sources.setdefault(str(sibling), sibling.read_bytes().decode("latin-1"))

    def describe(self) -> dict[str, object]:
        """The sources, and a checksum of the files imported so far. A `+` adds one of those that may be later."""
        checksum = _checksum(self.sources[path] for path in self.imported)
        loaded = set(map(Path, self.imported))
        if later := reachable_files(loaded, list(map(Path, self.sources)), self._own_source) - loaded:
            checksum += "+" + _checksum(self.sources[str(path)] for path in sorted(later))
        return {"frozen": self.sources, "checksum": checksum}

    def get(self, name: str) -> UserValue:
        found = self.module
        for part in name.split("."):
            found = getattr(found, part, None)  # type: ignore[assignment]
        if not callable(found):
            raise MistakeError(
                f"{self.name} has no function or class `{name}`; it has: {', '.join(self.own_callables())}"
            )
        return found

    def has(self, name: str) -> bool:
        return name in vars(self.module)

    def own_callables(self) -> dict[str, Any]:
        members = vars(self.module).items()
        return {
            name: one
            for name, one in members
            if callable(one) and not name.startswith("_") and getattr(one, "__module__", None) == self.module.__name__
        }

    def _is_own(self, path: Path) -> bool:
        is_library = any(part in ("site-packages", "dist-packages") for part in path.parts) or path.is_relative_to(
            Path(inspect.__file__).parent
        )
        return path == self.path or (path.is_relative_to(self.root) and not is_library)

    def _own_source(self, path: Path) -> bytes | None:
        is_there = str(path) in self.sources or (self._is_own(path) and path.is_file())
        return self._source(str(path)) if is_there else None

    def _source(self, path: str) -> bytes:
        if path not in self.sources:
            # Latin-1 carries any bytes through JSON.
            self.sources[path] = Path(path).read_bytes().decode("latin-1")
        return self.sources[path].encode("latin-1")

    def _intercept_imports(self) -> None:
        usual = SourceFileLoader.get_code

        def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            path = loader.path
            if not self._is_own(Path(path)):
                return usual(loader, name)
            source = self._source(path)
            self.imported.append(path)
            linecache.cache[path] = (len(source), None, source.decode(errors="replace").splitlines(True), path)
            return compile(source, path, "exec", dont_inherit=True)

        SourceFileLoader.get_code = get_code  # type: ignore[assignment,method-assign]

    def _import_file(self) -> ModuleType:
        if str(self.path) not in self.sources and not self.path.is_file():
            raise MistakeError(f"{self.path} is not a file; check the path")
        sys.path.insert(0, str(self.root))
        if levels := _relative_import_levels(self._source(str(self.path)), self.path):
            return self._import_in_package(levels)
        # Under its own name, processes that it spawns can import it. A file called `math.py` cannot have that.
        is_free = self.path.stem.isidentifier() and self.path.stem not in sys.modules.keys() | sys.stdlib_module_names
        return _execute(self.path.stem if is_free else "tidepool_user_code", self.path)

    def _import_in_package(self, levels: int) -> ModuleType:
        """Imports the file as a member of a package that starts at least `levels` folders above it."""
        self.path = self.path.parent.resolve() / self.path.name
        folders = self.path.parents
        top = min(levels, len(folders)) - 1
        while top + 1 < len(folders) and (folders[top + 1] / "__init__.py").is_file():
            top += 1
        self.root = folders[top]
        package = ".".join([_top_package(self.root), *self.path.parent.relative_to(self.root).parts])
        parent = importlib.import_module(package)
        if self.path.name == "__init__.py":
            return parent
        name = f"{package}.{self.path.stem.replace('.', '_')}"
        return sys.modules.get(name) or _execute(name, self.path)


def _checksum(sources: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(sources).encode()).hexdigest()


def _relative_import_levels(source: bytes, path: Path) -> int:
    """The most leading dots in any `from ... import` of the source."""
    nodes = ast.walk(compile(source, path, "exec", ast.PyCF_ONLY_AST))
    return max((node.level for node in nodes if isinstance(node, ast.ImportFrom)), default=0)


def _top_package(folder: Path) -> str:
    """Makes the folder importable, and returns its name as a package: its own, unless that means something else."""
    sys.path.append(str(folder.parent))
    is_free = folder.name.isidentifier() and folder.name not in sys.modules
    spec = importlib.util.find_spec(folder.name) if is_free else None
    if spec is not None and list(spec.submodule_search_locations or ())[:1] == [str(folder)]:
        return folder.name
    name = "tidepool_user_package"
    if (folder / "__init__.py").is_file():
        _execute(name, folder / "__init__.py")
    else:
        sys.modules[name] = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
        sys.modules[name].__path__ = [str(folder)]
    return name


def _execute(name: str, path: Path) -> ModuleType:
    loader = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _modules_in(folder: Path) -> list[Path]:
    packages = (marker.parent for marker in folder.glob("*/__init__.py") if not marker.parent.is_symlink())
    return [*folder.glob("*.py"), *(module for package in packages for module in _modules_in(package))]


def _find_module(name: str) -> Path:
    """Its source file, found without running any of it."""
    top, *below = name.split(".")
    spec = importlib.util.find_spec(top) if top.isidentifier() else None
    if spec is None:
        raise MistakeError(
            f"{sys.executable} has no module `{top}`; install it, or name another Python in TIDEPOOL_PYTHON"
        )
    for folder in spec.submodule_search_locations or ():
        stem = Path(folder, *below)
        return stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
    return Path(spec.origin or top).absolute()


def finish(result: UserValue) -> UserValue:
    """The result of a call, awaited if the function was async."""
    if not isinstance(result, Awaitable):
        return result
    if not LOOP.is_running():
        return LOOP.run_until_complete(awaited(result))
    # Under `tidepool.train` the loop has a thread of its own, since a notebook's main thread is running another.
    future = asyncio.run_coroutine_threadsafe(awaited(result), LOOP)
    try:
        return future.result()
    finally:
        future.cancel()


async def awaited(result: Awaitable[UserValue]) -> UserValue:
    """A child that the coroutine forks ends with it, and so runs none of the loop's other tasks."""
    with forks_end_here():
        return await result


def named_parameters(function: Callable[..., object]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(function).parameters.items()
    return {name: one for name, one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)}


def accepted(function: Callable[..., object], offered: dict[str, Any]) -> dict[str, Any]:
    """Those of the keyword arguments that the function takes."""
    parameters = inspect.signature(function).parameters
    if any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
        return offered
    return {name: value for name, value in offered.items() if name in parameters}


def require_arguments(function: Callable[..., object], offered: dict[str, Any], kwargs: dict[str, Any]) -> None:
    name = getattr(function, "__name__", "the function")
    if unknown := kwargs.keys() - accepted(function, kwargs).keys():
        raise MistakeError(f"`{name}` takes no argument `{min(unknown)}`; remove it from `kwargs`")
    for parameter in named_parameters(function).values():
        if parameter.default is parameter.empty and parameter.name not in offered:
            raise MistakeError(
                f"`{name}` needs `{parameter.name}`, which is in neither `kwargs` nor {', '.join(offered)}"
            )


def with_folded_names(columns: dict[str, Any]) -> dict[str, Any]:
    """The columns, each also under its name in lower case."""
    return {name.strip().lower(): value for name, value in columns.items()} | columns
