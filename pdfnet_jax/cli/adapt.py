"""Train a few-shot object detector, from about ten boxes or polygons per class."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from pdfnet_jax.cli.evaluate_objects import add_label_arguments
from pdfnet_jax.cli.predict import add_bands_argument, add_model_arguments, parse_aoi, split_bands
from pdfnet_jax.cli.process import enable_compilation_cache
from pdfnet_jax.text import escape_unprintable, format_count

if TYPE_CHECKING:
    from pdfnet_jax.few_shot.model import ClassDetector


def add_arguments(parser: ArgumentParser) -> None:
    """Define the arguments of `pdfnet adapt`."""
    add = parser.add_argument
    label_files: dict = {"type": Path, "metavar": "FILE|DIR"}
    add("scenes", nargs="*", metavar="SCENE", help="an image, a directory, or a GeoTIFF's URL")
    add("--labels", required=True, **label_files, help="a box, polygon or point per example")
    add("--out", required=True, type=Path, metavar="MODEL.safetensors", help="the new model")
    add_label_arguments(add)
    add("--object-size", metavar="SIZE", help="length of the objects at points: 12m, or 24 pixels")
    add("--complete", action="store_true", help="every instance is labeled; the rest is background")
    add("--aoi", type=parse_aoi, metavar="FILE|W,S,E,N", help="the only area that is --complete")
    add("--false-finds", **label_files, help="false positives, to use as hard negatives")
    add("--overwrite", action="store_true", help="replace --out, unless it is an input")
    add("--steps", type=int, metavar="N", help="training steps per fold (default, or 0: 400)")
    add_model_arguments(parser)
    add_bands_argument(parser)


def run(arguments: Namespace) -> int:
    """Adapt, write the model, and print the cross-validation of each class."""
    from pdfnet_jax.adaptation.pipeline import adapt
    from pdfnet_jax.few_shot.model import FewShotModel
    from pdfnet_jax.inference.inputs import find_named_scenes

    enable_compilation_cache()
    bands, band_files = split_bands(arguments.bands)
    model = adapt(
        find_named_scenes(arguments.scenes, band_files),
        arguments.labels,
        out=arguments.out,
        overwrite=arguments.overwrite,
        class_field=arguments.class_field,
        labels_layer=arguments.labels_layer,
        object_size=arguments.object_size,
        complete=arguments.complete,
        aoi=arguments.aoi,
        false_finds=arguments.false_finds,
        bands=bands,
        steps=arguments.steps,
        model=arguments.model,
        backbone_weights=arguments.backbone_weights,
    ).kind
    assert isinstance(model, FewShotModel)
    for detector in model.detectors:
        print(_format_result(detector, is_complete=arguments.complete))
    print(f"Wrote {arguments.out}")
    return 0


def _format_result(detector: "ClassDetector", *, is_complete: bool) -> str:
    result = detector.validation
    sizes = detector.sizes.to_meters(detector.gsd) if detector.gsd else detector.sizes
    (low, high), labels = result.recall_interval, format_count(result.label_count, "held-out label")
    lines = [
        f"{escape_unprintable(detector.name) or 'Objects'} of {sizes}"
        + ("" if result.is_usable else ": UNUSABLE"),
        f"Finds {result.true_positive_count} of {labels}"
        f": recall {result.recall:.2f} (95% interval {low:.2f} to {high:.2f})",
    ]
    if is_complete or result.false_positive_count:
        false_positives = format_count(result.false_positive_count, "false positive")
        lines.append(false_positives + (f": F1 {result.f1:.2f}" if is_complete else ""))
    if result.unlabeled_count:
        others = format_count(result.unlabeled_count, "other detection")
        lines.append(f"{others} in the sampled tiles: unlabeled instances, or false positives")
    return "\n  ".join(lines)
