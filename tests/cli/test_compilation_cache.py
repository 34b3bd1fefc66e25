import jax
import pytest

from pdfnet_jax.cli.process import enable_compilation_cache


@pytest.mark.parametrize("is_distributed", [False, True])
def test_default_compilation_cache_is_single_host_only(monkeypatch, is_distributed):
    options = {}
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: is_distributed)
    monkeypatch.setattr(jax.config, "update", options.__setitem__)
    enable_compilation_cache()
    assert ("jax_compilation_cache_dir" in options) != is_distributed
