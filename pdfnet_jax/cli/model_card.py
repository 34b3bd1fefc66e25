"""Generate a model card, for sharing a model on the Hugging Face Hub."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from pdfnet_jax.io.output import validate_outputs, write_output
from pdfnet_jax.models.weights import resolve_model_path


def add_arguments(parser: ArgumentParser) -> None:
    """Define the command's options."""
    parser.add_argument("model", metavar="MODEL", help="a model file, or a shipped model's name")
    parser.add_argument("--out", required=True, type=Path, metavar="README.md")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing file")


def run(arguments: Namespace) -> int:
    """Write the model card, and return the exit status."""
    from pdfnet_jax.models.model_card import render_model_card
    from pdfnet_jax.models.model_file import read_model_file

    model_path = resolve_model_path(arguments.model)
    validate_outputs([arguments.out], inputs=[model_path], overwrite=arguments.overwrite)
    card = render_model_card(read_model_file(model_path))
    write_output(arguments.out, card.encode(), overwrite=arguments.overwrite)
    print(f"Wrote {arguments.out}")
    return 0
