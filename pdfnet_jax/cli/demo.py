"""Run the default model on a few synthetic scenes, and draw the results as a contact sheet."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import pdfnet_jax
from pdfnet_jax.cli.process import enable_compilation_cache
from pdfnet_jax.io.output import write_output


def add_arguments(parser: ArgumentParser) -> None:
    """Define the command's options."""
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("demo"),
        metavar="DIR",
        help="output directory of pdfnet-demo.png (default: %(default)s)",
    )


def run(arguments: Namespace) -> int:
    """Write the contact sheet, and return the exit status."""
    from pdfnet_jax.data.synthetic import SCENE_TYPES, draw_scene
    from pdfnet_jax.inference.visualization import draw_contact_sheet
    from pdfnet_jax.io.images import encode_png

    enable_compilation_cache()
    detector = pdfnet_jax.load()
    images = {f"synthetic scene: {name}": draw_scene(i)[0] for i, name in enumerate(SCENE_TYPES)}
    results = {caption: (image, detector(image)) for caption, image in images.items()}
    path = arguments.out / "pdfnet-demo.png"
    write_output(path, encode_png(draw_contact_sheet(results)))
    print(f"Wrote {path}")
    return 0
