from dataclasses import replace

import jax
import numpy as np
import pytest
import shapely

import pdfnet_jax
from pdfnet_jax.models.model_file import read_model_file, write_model_file
from tests.helpers import REFERENCES

REFERENCE = dict(np.load(REFERENCES / "adapted-1.npz"))


def load_adapted_model(directory, **overrides):
    model = read_model_file(REFERENCES / "format-1.safetensors")
    names = "scale", "centre", "exemplars", "weights", "bias"
    model.parts["kind"] = {name: REFERENCE[name] for name in names} | overrides
    write_model_file(directory / "adapted.safetensors", model)
    return pdfnet_jax.load(directory / "adapted.safetensors")


def test_stored_object_class_reproduces_detections(tmp_path):
    stand_in = pdfnet_jax.Detector(lambda x: jax.device_put((x[..., 0] - np.float32(150)) / 4), 64)
    detector = replace(stand_in, kind=load_adapted_model(tmp_path).kind)
    objects = detector.objects(REFERENCE["pixels"])
    bounds, expected_bounds = shapely.bounds(objects.in_pixels), REFERENCE["bounds"]
    order, expected_order = np.argsort(bounds[:, 0]), np.argsort(expected_bounds[:, 0])
    np.testing.assert_allclose(bounds[order], expected_bounds[expected_order], atol=1)
    expected_scores = REFERENCE["scores"][expected_order]
    np.testing.assert_allclose(objects["mean_score"][order], expected_scores, atol=0.01)


def test_load_names_corrupt_tensor(tmp_path):
    with pytest.raises(pdfnet_jax.InputError, match="kind/"):
        load_adapted_model(tmp_path, weights=REFERENCE["weights"][1:])
