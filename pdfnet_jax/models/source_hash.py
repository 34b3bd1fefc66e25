"""A hash of a custom component's code, which detects weights that were trained with other code.

It covers the component's attributes and methods, and the functions, classes and constants that they
refer to. It ignores comments, docstrings, formatting, and the rest of the file.
"""

import ast
import dataclasses
import hashlib
import inspect
import sys
import textwrap
from collections.abc import Iterator, Mapping
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

# Only the names of these packages' functions are hashed, so that an upgrade changes no hash.
_LIBRARIES = sys.stdlib_module_names | {
    *("pdfnet_jax", "jax", "jaxlib", "flax", "optax", "chex", "jaxtyping", "numpy", "scipy")
}
_HASHED_SPECIAL_METHODS = ("__call__", "__post_init__")
_FLAX_ATTRIBUTES = ("parent", "scope")


def hash_source(component: Any) -> str:
    """Return the SHA-256 of a Flax module's or a function's code and settings."""
    return hashlib.sha256("\n".join(_describe(component, set())).encode()).hexdigest()


def _describe(value: Any, visited: set[Any]) -> Iterator[str]:
    """Yield strings that identify `value` in any process. Arrays and mutable state yield none."""
    if value is None or isinstance(value, str | bytes | int | float):
        yield repr(value)
    elif isinstance(value, tuple):
        for item in value:
            yield from _describe(item, visited)
    elif isinstance(value, partial):
        yield from _describe((value.func, value.args, *value.keywords.items()), visited)
    elif isinstance(value, property):
        yield from _describe(value.fget, visited)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from _describe((type(value), *_get_non_default_fields(value)), visited)
    elif isinstance(value, type):
        yield from _describe_class(value, visited)
    elif callable(value) or isinstance(value, classmethod):
        function = inspect.unwrap(getattr(value, "__func__", value))  # type: ignore[arg-type]
        if isinstance(function, FunctionType):
            yield from _describe_function(function, visited)
        else:
            yield from _describe_class(type(function), visited)


def _get_non_default_fields(instance: Any) -> Iterator[tuple[str, Any]]:
    for field in dataclasses.fields(instance):
        value = getattr(instance, field.name, None)
        is_default = value is field.default or (
            isinstance(value, str | int | float) and value == field.default
        )
        if not is_default and field.name not in _FLAX_ATTRIBUTES:
            if isinstance(value, Mapping):
                value = tuple(value.items())
            yield field.name, tuple(value) if isinstance(value, list) else value


def _describe_class(cls: type, visited: set[Any]) -> Iterator[str]:
    if _is_library_code(cls.__module__):
        yield cls.__name__
    elif cls not in visited:
        visited.add(cls)
        for name, attribute in sorted(vars(cls).items()):
            is_method = inspect.isfunction(attribute) and not name.startswith("__")
            is_public = not name.startswith("_") and name not in _FLAX_ATTRIBUTES
            if is_method or is_public or name in _HASHED_SPECIAL_METHODS:
                # Flax stores a property in the `wrapped` attribute of its own descriptor.
                yield from _describe((name, getattr(attribute, "wrapped", attribute)), visited)
        yield from _describe(cls.__bases__, visited)


def _describe_function(function: FunctionType, visited: set[Any]) -> Iterator[str]:
    if _is_library_code(function.__module__):
        yield function.__name__
    elif function not in visited:
        visited.add(function)
        yield _normalize_source(function)
        names = sorted(set(_list_referenced_names(function.__code__)))
        namespaces = [function.__globals__]
        namespaces += [
            vars(module)
            for module in map(function.__globals__.get, names)
            if isinstance(module, ModuleType) and not _is_library_code(module.__name__)
        ]
        references = [scope[name] for scope in namespaces for name in names if name in scope]
        references += [cell.cell_contents for cell in function.__closure__ or () if _is_set(cell)]
        yield from _describe((*references, function.__defaults__), visited)


def _is_set(cell: Any) -> bool:
    return cell != type(cell)()


def _list_referenced_names(code: CodeType) -> Iterator[str]:
    yield from (name for name in code.co_names if not name.startswith("__"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_referenced_names(constant)


def _normalize_source(function: FunctionType) -> str:
    try:
        source = inspect.getsource(function)
    except OSError:  # It was defined by `exec`.
        constants = tuple(function.__code__.co_consts)
        return " ".join([function.__code__.co_code.hex(), *_describe(constants, set())])
    try:
        tree = ast.parse(textwrap.dedent(source))
    except SyntaxError:  # The lines of a lambda may be part of a larger expression.
        return " ".join(source.split())
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return ast.unparse(tree)


def _is_library_code(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _LIBRARIES
