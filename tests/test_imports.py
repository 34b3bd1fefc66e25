"""The layer order of docs/reference/development.md: imports point down, never up."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = """cli __init__ experiments reporting evaluation adaptation train inference few_shot
    metrics detection lowrank models data io geo ops config progress batching concurrency allocator
    text errors""".split()
SOURCES = sorted(ROOT.glob("pdfnet_jax/**/*.py"))
BUILDER_SOURCES = sorted(ROOT.glob("tfds_orssd/*.py"))


def iterate_imports(file):
    """Yield the full name of everything that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file}: relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def get_imported_layers(file):
    names = (name.split(".") for name in iterate_imports(file))
    return {
        parts[0] if parts and parts[0] in LAYERS else "__init__"
        for package, *parts in names
        if package == "pdfnet_jax"
    }


def get_layer(file):
    return file.relative_to(ROOT).parts[1].removesuffix(".py")


def test_imports_point_down():
    for file in SOURCES:
        allowed = ["cli"] if file.stem == "__main__" else LAYERS[LAYERS.index(get_layer(file)) :]
        assert get_imported_layers(file) <= set(allowed), file


def test_manual_lists_packages_in_layer_order():
    manual = (ROOT / "docs/reference/development.md").read_text()
    packages = [layer for layer in LAYERS if (ROOT / "pdfnet_jax" / layer).is_dir()]
    assert re.findall(r"(?m)^\| `pdfnet_jax/(\w+)/`", manual) == packages


def test_builder_imports_only_data_layers():
    for file in BUILDER_SOURCES:
        assert get_imported_layers(file) <= {"data", "io", "geo", "concurrency", "errors"}, file


def test_only_tfds_module_imports_builder():
    importers = [f for f in SOURCES if any(n.startswith("tfds_orssd") for n in iterate_imports(f))]
    assert importers == [ROOT / "pdfnet_jax/data/tfds.py"]


def test_only_io_and_geo_use_file_libraries():
    for file in [*SOURCES, *BUILDER_SOURCES]:
        if get_layer(file) not in ("io", "geo"):
            assert not [
                n for n in iterate_imports(file) if n.startswith(("rasterio", "pyogrio"))
            ], file
            assert "Image.open(" not in file.read_text(), file


def test_only_concurrency_module_creates_thread_pools():
    assert [f.name for f in SOURCES if "ThreadPoolExecutor" in f.read_text()] == ["concurrency.py"]


@pytest.mark.parametrize(
    ("module", "slow_library"),
    [
        ("pdfnet_jax.cli", "jax"),
        ("pdfnet_jax.io.readers", "rasterio"),
        ("tfds_orssd.tfds_orssd_dataset_builder", "jax"),
    ],
)
def test_slow_library_is_imported_lazily(module, slow_library):
    script = f"import sys, {module}; sys.exit({slow_library!r} in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
