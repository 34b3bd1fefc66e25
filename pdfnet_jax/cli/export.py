"""Export a network as ONNX."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from pdfnet_jax.cli.predict import add_model_arguments
from pdfnet_jax.io.output import validate_outputs, write_output
from pdfnet_jax.models.weights import resolve_model_path


def add_arguments(parser: ArgumentParser) -> None:
    """Define the command's options."""
    add_model_arguments(parser)
    parser.add_argument("--out", required=True, type=Path, metavar="FILE.onnx")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing file")


def run(arguments: Namespace) -> int:
    """Write the ONNX file, and return the exit status."""
    model_path = resolve_model_path(arguments.model)
    validate_outputs([arguments.out], inputs=[model_path], overwrite=arguments.overwrite)

    from pdfnet_jax.inference.onnx_export import export_model_file

    content = export_model_file(model_path, arguments.backbone_weights)
    write_output(arguments.out, content, overwrite=arguments.overwrite)
    print(f"Wrote {arguments.out}")
    return 0
