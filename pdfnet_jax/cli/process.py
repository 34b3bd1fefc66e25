"""Process-level setup of every command: logging, error reporting and the compilation cache."""

import importlib
import logging
import os
import re
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable, Mapping
from pathlib import Path

from pdfnet_jax.allocator import tune_memory
from pdfnet_jax.errors import InputError


class _OptionFormatter(logging.Formatter):
    def __init__(self, option_names: Mapping[str, str]) -> None:
        super().__init__()
        self._option_names = option_names

    def format(self, record: logging.LogRecord) -> str:
        return replace_parameter_names(super().format(record), self._option_names)


def run_command(command: Callable[[Namespace], int], arguments: Namespace) -> int:
    """Run `command` and return its exit status. An input or I/O error is one line and status 1."""
    handler = logging.StreamHandler()
    handler.setFormatter(_OptionFormatter(arguments.option_names))
    logger = logging.getLogger("pdfnet_jax")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    warnings.filterwarnings("ignore", module="PIL")  # Decoding errors are raised, not warned of.
    # After a failed write, Orbax would log the reported error again, with a traceback.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")
    sys.unraisablehook = _print_unraisable_exception
    tune_memory()
    try:
        for name in arguments.imports:
            _import_user_module(name)
        return command(arguments)
    except (InputError, OSError) as error:
        print_error(error, arguments)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130


def _print_unraisable_exception(unraisable: "sys.UnraisableHookArgs") -> None:
    """Ignore the writes that TensorStore completes after a failed save has closed its loop."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def _import_user_module(name: str) -> None:
    """Import a .py file, or a module that is installed or in the working directory."""
    path = Path(name)
    directory, module_name = (path.parent, path.stem) if path.suffix == ".py" else (Path(), name)
    sys.path.insert(0, str(directory.absolute()))
    try:
        importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise InputError(f"--import {name}: {error}") from error


def print_error(error: Exception, arguments: Namespace) -> None:
    """Print `error` on one line of stderr, with the option names of the parsed command."""
    message = str(error)
    if isinstance(error, OSError) and error.filename:
        cause = error.strerror or " ".join(map(str, error.args)) or type(error).__name__
        message = f"{error.filename}: {cause}"
    message = replace_parameter_names(message, arguments.option_names)
    # One write, so that the output of other threads cannot split the line.
    sys.stderr.write(f"error: {' '.join(message.splitlines())}\n")


def replace_parameter_names(message: str, option_names: Mapping[str, str]) -> str:
    """Replace each backticked parameter name that `option_names` has with its option."""
    return re.sub(r"`(\w+)`", lambda match: option_names.get(match[1], match[0]), message)


def enable_compilation_cache() -> None:
    """Enable JAX's persistent compilation cache, unless the environment configures it.

    A multi-host run gets no default cache, because its directory must be shared by all hosts.
    """
    import jax
    import platformdirs

    if "JAX_COMPILATION_CACHE_DIR" not in os.environ and not jax.distributed.is_initialized():
        jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("pdfnet-jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.3)
