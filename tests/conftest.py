import annotationlib
import http.server
import os
import tempfile
import threading
from pathlib import Path

import jax
import jaxtyping
import numpy as np
import pytest
from hypothesis import settings

_jaxtyped = jaxtyping.jaxtyped


def _check_array_annotations(typechecker):
    """Check the shapes of top-level functions, methods and dataclasses. mypy checks other types.

    The import hook would decorate every function, and a closure each time that it is created. That
    takes a third of the time of the tests of file handling.
    """

    def decorate(target):
        annotations = annotationlib.get_annotations(target, format=annotationlib.Format.FORWARDREF)
        if "<locals>" in target.__qualname__ or "jaxtyping" not in repr(annotations):
            return target
        return _jaxtyped(target, typechecker=typechecker)

    return decorate


jaxtyping.jaxtyped = _check_array_annotations

from pdfnet_jax.allocator import tune_memory  # noqa: E402

tune_memory()  # As every command does.

# One cache of compiled programs serves all workers, and all commands that they start. So these are
# set through the environment too.
_OPTIONS = {
    "jax_compilation_cache_max_size": 2**40,  # With a limit, JAX locks the cache while it writes.
    "jax_persistent_cache_min_compile_time_secs": 0.1,
    "jax_disable_most_optimizations": True,  # Small programs take longer to optimize than to run.
    "jax_platforms": "cpu",
    "jax_num_cpu_devices": 4,
}
_cache = tempfile.TemporaryDirectory(prefix="pdfnet-tests-")
_OPTIONS["jax_compilation_cache_dir"] = os.environ.setdefault("PDFNET_TEST_CACHE", _cache.name)
for name, value in _OPTIONS.items():
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)
jax.config.update("jax_numpy_rank_promotion", "raise")
os.environ["NO_GCE_CHECK"] = "true"

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """Start with the slowest tests, so that the workers finish together."""
    items.sort(key=lambda item: item.path.parent.name != "integration")


def pytest_unconfigure():
    _cache.cleanup()


def _require_variable(variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} is not set")
    return Path(os.environ[variable])


@pytest.fixture
def orssd():
    return _require_variable("ORSSD_DIR")


@pytest.fixture
def published_maps():
    return _require_variable("ORSSD_MAPS_DIR")


@pytest.fixture
def hub():
    _require_variable("PDFNET_TEST_HUB")


@pytest.fixture
def tfds_command():
    return _require_variable("PDFNET_TEST_TFDS")


@pytest.fixture(scope="module")
def xla_optimizations():
    """Enables XLA's optimizations, as in a user's process."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(scope="session", autouse=True)
def cpu_without_bfloat16():
    """Disables bfloat16, so that the shipped models give the same maps on every machine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pdfnet_jax.inference.loading.has_cpu_bfloat16", lambda: False)
        yield


@pytest.fixture
def assert_cli_error(capsys):
    """Return a function that asserts exit status 1 and one error line with each substring."""
    from pdfnet_jax.cli import main

    def assert_error(arguments, *substrings):
        capsys.readouterr()
        assert main([str(argument) for argument in arguments]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert line.startswith("error: ")
        assert [text for text in substrings if str(text) not in line] == []

    return assert_error


@pytest.fixture(scope="session")
def smoke_run(tmp_path_factory):
    """The run directory of a finished `smoke` run. Tests must not modify it."""
    from pdfnet_jax.train.recipe import load_recipe
    from pdfnet_jax.train.stages import train_recipe

    train_recipe(load_recipe("smoke"), workdir := tmp_path_factory.mktemp("smoke"))
    return workdir


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    """The same for the `tiny` network."""
    from tests.helpers import build_tiny_arguments, run_cli

    workdir = tmp_path_factory.mktemp("tiny")
    assert run_cli(*build_tiny_arguments(workdir)) == 0
    return workdir


@pytest.fixture
def brightness_detector(monkeypatch):
    """Replaces every model by a threshold on the red band."""
    import pdfnet_jax
    from pdfnet_jax.inference.detector import Detector

    detector = Detector(lambda images: jax.device_put((images[..., 0] - np.float32(135)) / 4), 64)
    monkeypatch.setattr(pdfnet_jax, "load", lambda *_, **__: detector)
    return detector


@pytest.fixture
def request_listener():
    """A loopback URL, and the requests that reach it."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def log_error(self, *_):
            requests.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/x.tif", requests
        server.shutdown()
