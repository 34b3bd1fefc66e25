from dataclasses import replace

import jax
import numpy as np
import pytest

from pdfnet_jax.data.synthetic import draw_scene
from pdfnet_jax.inference import network_predictor
from pdfnet_jax.models import trace_cache
from pdfnet_jax.models.network import InputScaling, Network
from pdfnet_jax.models.serialization import read_network

PIXELS = draw_scene(0, (64, 64))[0][None]


def clear_jit_cache():
    """Simulate a new process for the predictor, without discarding other tests' compilations."""
    network_predictor._call_traced.clear_cache()


def predict_logits(network, params):
    return network_predictor.build_network_predictor(network, params).logits(PIXELS)


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(trace_cache, "get_trace_cache_directory", lambda: tmp_path)
    clear_jit_cache()
    return tmp_path


@pytest.mark.usefixtures("cache_directory")
def test_trace_cache_is_keyed_by_network_not_params(smoke_run, monkeypatch):
    network, params = read_network(smoke_run / "model.safetensors")
    other_network = replace(network, scaling=InputScaling(mean=(0.1, 0.2, 0.3)))
    other_params = jax.tree.map(lambda param: param / 2, params)
    cases = [(network, other_params), (other_network, params)]
    expected = [jax.jit(case_network)(case_params, PIXELS) for case_network, case_params in cases]
    predict_logits(network, params)
    predict_logits(other_network, params)
    clear_jit_cache()
    monkeypatch.setattr(Network, "forward", lambda *_, **__: pytest.fail("trace cache miss"))
    np.testing.assert_allclose([predict_logits(*case) for case in cases], expected, atol=1e-4)


def test_trace_cache_skips_custom_backbone(tiny_run, cache_directory):
    assert np.ptp(predict_logits(*read_network(tiny_run / "model.safetensors"))) > 0
    assert list(cache_directory.iterdir()) == []


def test_load_or_trace_reuses_entry(tmp_path):
    assert trace_cache.load_or_trace(lambda: b"old", tmp_path, "key") == b"old"
    assert trace_cache.load_or_trace(lambda: b"new", tmp_path, "key") == b"old"


def test_load_or_trace_retraces_after_source_change(tmp_path, monkeypatch):
    trace_cache.load_or_trace(lambda: b"old", tmp_path, "key")
    monkeypatch.setattr(trace_cache, "_hash_source_files", lambda: "edited")
    assert trace_cache.load_or_trace(lambda: b"new", tmp_path, "key") == b"new"


def test_load_or_trace_tolerates_unwritable_directory(tmp_path):
    (regular_file := tmp_path / "file").touch()
    assert trace_cache.load_or_trace(lambda: b"trace", regular_file, "key") == b"trace"


@pytest.mark.parametrize("kept_bytes", [0, 10, -1])
def test_truncated_entry_is_traced_again(tmp_path, kept_bytes):
    trace_cache.load_or_trace(lambda: b"first trace" * 9, tmp_path, "key")
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:kept_bytes])
    assert trace_cache.load_or_trace(lambda: b"second", tmp_path, "key") == b"second"
    assert trace_cache.load_or_trace(lambda: b"third", tmp_path, "key") == b"second"


def test_cache_size_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(trace_cache, "MAX_CACHE_BYTES", 2500)
    for key in range(5):
        trace_cache.load_or_trace(lambda: np.random.default_rng(0).bytes(1000), tmp_path, key)
    assert len(list(tmp_path.iterdir())) == 2
