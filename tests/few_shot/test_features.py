from functools import cache
from unittest.mock import Mock

import jax
import numpy as np
import pytest

from pdfnet_jax.data.synthetic import draw_scene
from pdfnet_jax.few_shot import embedding, features


@pytest.mark.parametrize("shape", [(1, 3), (27, 29), (55, 81)])
def test_encode_image_stitches_tiles_in_place(monkeypatch, shape):
    monkeypatch.setattr(features, "encode_batch", lambda x: np.float32(x[:, ::14, ::14]))
    expected = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    tokens, token_size = features.encode_image(expected.repeat(14, 0).repeat(14, 1), 1.0)
    np.testing.assert_array_equal(tokens, expected)
    assert token_size.tolist() == [14, 14]


def test_encode_batch_matches_backbone(monkeypatch):
    # The backbone interpolates the position embeddings, so the two agree only on a constant table.
    params = features.load_dinov2_params()
    positions = params["embeddings"]["position_embeddings"].copy()
    positions[:, 1:] = positions[:, 700:701]
    params["embeddings"]["position_embeddings"] = positions
    monkeypatch.setattr(features, "load_dinov2_params", lambda: params)
    monkeypatch.setattr(features, "_load_encoder", features._load_encoder.__wrapped__)
    monkeypatch.setattr(embedding, "_load_variables", lambda: {"params": jax.device_put(params)})
    images = np.random.default_rng(0).integers(0, 256, (1, 84, 84, 3), np.uint8)
    actual = features.encode_batch(images)[:, 1:-1, 1:-1, 384:].mean(axis=(1, 2))
    np.testing.assert_allclose(actual, embedding.compute_embeddings(images), atol=2e-3)


def test_accelerator_tiles_share_batches_and_match_cpu(monkeypatch):
    tiles = [draw_scene(seed)[0][100:156, 100:156] for seed in range(12)]
    expected = np.stack(list(features.encode_tiles(tiles)))
    apply_encoder = Mock(wraps=features._apply_encoder)
    monkeypatch.setattr(features, "_apply_encoder", apply_encoder)
    monkeypatch.setattr(features, "get_accelerators", lambda: jax.local_devices()[:1])
    monkeypatch.setattr(features, "_load_encoder", cache(features._load_encoder.__wrapped__))
    actual = np.stack(list(features.encode_tiles(tiles)))
    assert apply_encoder.call_count < len(tiles)
    assert 0 < np.abs(actual - expected).mean() < 0.02  # bfloat16, on tokens of unit variance.
