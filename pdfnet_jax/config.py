"""Conversion between frozen config dataclasses and dicts, TOML files, presets and overrides."""

import dataclasses
import difflib
import sys
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec

from pdfnet_jax.errors import InputError

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
PositiveCount = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
NonNegative = Annotated[float, msgspec.Meta(ge=0, le=sys.float_info.max)]
Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]

ConfigDict = dict[str, Any]

_PACKAGE_DIRECTORY = Path(__file__).parent
# The presets are inside the package in a wheel, and next to it in a source checkout.
PRESET_DIRECTORY = (
    _PACKAGE_DIRECTORY / "configs"
    if (_PACKAGE_DIRECTORY / "configs").is_dir()
    else _PACKAGE_DIRECTORY.parent / "configs"
)


def from_dict[ConfigT](
    config_type: type[ConfigT], values: Mapping[str, Any], *, origin: str
) -> ConfigT:
    """Build a config dataclass from a nested dict.

    Args:
        config_type: The dataclass to build.
        values: Its field values. Missing fields take their defaults.
        origin: The source of `values`, such as a file path, for error messages.

    Raises:
        InputError: If a key is unknown or a value is invalid.
    """
    validate_keys(config_type, flatten_keys(values), origin=origin)
    try:
        return msgspec.convert(values, config_type)
    except msgspec.ValidationError as error:
        cause, _, key = str(error).partition(" - at `$.")
        key = key.rstrip("`")
        if choices := _get_choices(config_type, key):
            actual = flatten_keys(values).get(key)
            cause = f"expected one of {', '.join(map(str, choices))}, got {actual!r}"
        raise InputError(": ".join(filter(None, (origin, key, cause)))) from error


def to_dict(config: Any) -> ConfigDict:
    """Convert a config to a nested dict, with its defaults, which later releases may change."""
    return dataclasses.asdict(config)


def flatten_keys(values: Mapping[str, Any], prefix: str = "") -> ConfigDict:
    """Flatten a nested dict to one with dotted keys, each starting with `prefix`."""
    flat_values: ConfigDict = {}
    for key, value in values.items():
        flat_values |= (
            flatten_keys(value, f"{prefix}{key}.")
            if isinstance(value, dict)
            else {prefix + key: value}
        )
    return flat_values


def validate_keys(config_type: type, keys: Iterable[str], *, origin: str) -> None:
    """Raise `InputError`, naming `origin`, if a dotted key is not a field of `config_type`."""
    known_keys = _list_dotted_keys(config_type)
    for key in keys:
        if key not in known_keys:
            matches = difflib.get_close_matches(key, known_keys, n=1)
            suggestion = f"; did you mean {matches[0]}?" if matches else ""
            raise InputError(f"{origin}: unknown key {key}{suggestion}")


def list_presets(preset_directory: Path = PRESET_DIRECTORY) -> list[str]:
    """Return the sorted names of the presets."""
    return sorted(path.stem for path in preset_directory.glob("*.toml"))


def read_config_chain(name: str, *, preset_directory: Path = PRESET_DIRECTORY) -> list[ConfigDict]:
    """Read a preset or TOML file, and the chain of files that it inherits with `extends`.

    Args:
        name: A preset name or a file path.
        preset_directory: The directory that contains the presets.

    Returns:
        The content of each file without its `extends` key, base config first.

    Raises:
        InputError: If a file is missing or is not TOML, or if the chain has a cycle.
    """
    chain: list[ConfigDict] = []
    directory, visited_paths = Path(), set()
    while True:
        is_preset = name in list_presets(preset_directory)
        path = preset_directory / f"{name}.toml" if is_preset else directory / name
        if path.resolve() in visited_paths:
            raise InputError(f"{path}: invalid extends: the file extends itself")
        chain.append(_read_toml(path, preset_directory))
        if "extends" not in chain[-1]:
            return chain[::-1]
        visited_paths.add(path.resolve())
        name, directory = str(chain[-1].pop("extends")), path.parent


def parse_overrides(config_type: type, overrides: Iterable[str]) -> ConfigDict:
    """Parse `KEY=VALUE` strings into a dict with dotted keys.

    Values are TOML. A string field of `config_type` needs no quotes, even for digits.
    """
    defaults = flatten_keys(to_dict(config_type()))
    string_keys = [key for key, value in defaults.items() if isinstance(value, str)]
    values: ConfigDict = {}
    for override in overrides:
        key, separator, text = (part.strip() for part in override.partition("="))
        if not separator:
            raise InputError(
                f"invalid override: expected KEY=VALUE, such as train.steps=100, got {override!r}"
            )
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            value = text
        is_string_key = any(f".{key}".endswith(f".{name}") for name in string_keys)
        values[key] = text if is_string_key and not isinstance(value, str) else value
    return values


def _get_choices(config_type: Any, key: str) -> tuple[Any, ...]:
    """Return the valid values of a dotted key, or () if its type does not enumerate them."""
    for name in key.split("."):
        fields = dataclasses.fields(config_type) if dataclasses.is_dataclass(config_type) else ()
        config_type = {field.name: field.type for field in fields}.get(name)
    if config_type is bool:
        return "true", "false"
    return get_args(config_type) if get_origin(config_type) is Literal else ()


def _list_dotted_keys(config_type: Any) -> list[str]:
    keys = []
    for field in dataclasses.fields(config_type):
        if dataclasses.is_dataclass(field.type):
            keys += [f"{field.name}.{key}" for key in _list_dotted_keys(field.type)]
        else:
            keys.append(field.name)
    return keys


def _read_toml(path: Path, preset_directory: Path) -> ConfigDict:
    if not path.is_file():
        raise InputError(
            f"{path}: neither a file nor a preset ({', '.join(list_presets(preset_directory))})"
        )
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: not valid TOML in UTF-8: {error}") from error
