"""The command line. Each command module parses, calls the library, and prints.

A command module defines `add_arguments` and `run`, and imports JAX and GDAL only inside `run`.
Messages show the library parameter `min_area` as --min-area. Where an option has another name than
its parameter, the module maps one to the other in `OPTION_NAMES`.
"""

from argparse import ArgumentParser
from collections.abc import Sequence

from pdfnet_jax import __version__
from pdfnet_jax.cli import (
    ablate,
    adapt,
    check_data,
    demo,
    evaluate,
    export,
    lowrank,
    model_card,
    predict,
    process,
    train,
)

COMMANDS = {
    "demo": demo,
    "predict": predict,
    "adapt": adapt,
    "evaluate": evaluate,
    "check-data": check_data,
    "train": train,
    "ablate": ablate,
    "lowrank": lowrank,
    "export": export,
    "model-card": model_card,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the `pdfnet` command with `argv`, by default `sys.argv[1:]`. Return the exit status."""
    parser = ArgumentParser(
        prog="pdfnet",
        description="Detect salient objects in aerial and satellite images.",
        suggest_on_error=True,
    )
    parser.add_argument("--version", action="version", version=f"pdfnet {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        summary = module.__doc__
        command = commands.add_parser(
            name, help=summary, description=summary, suggest_on_error=True
        )
        module.add_arguments(command)
        command.add_argument(
            "--import",
            dest="imports",
            action="append",
            default=[],
            metavar="MODULE",
            help="first import this module or .py file, which registers custom components",
        )
    arguments = parser.parse_args(argv)
    module = COMMANDS[arguments.command]
    arguments.option_names = {
        name: f"--{name.replace('_', '-')}" for name in vars(arguments)
    } | getattr(module, "OPTION_NAMES", {})
    return process.run_command(module.run, arguments)
