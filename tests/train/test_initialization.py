import numpy as np

import pdfnet_jax
from pdfnet_jax.data.synthetic import draw_scene
from tests.helpers import build_smoke_arguments, read_run_model, run_cli
from tests.train.helpers import build_start_override


def test_start_from_rejects_different_architecture(smoke_run, tmp_path, assert_cli_error):
    overrides = [build_start_override(smoke_run), "model.down_up=false"]
    assert_cli_error(
        build_smoke_arguments(tmp_path, *overrides), "train.start_from", "model.down_up"
    )


def test_added_attention_preserves_initial_predictions(smoke_run, tmp_path):
    overrides = [build_start_override(smoke_run), "model.attention_paths=2", "train.steps=0"]
    assert run_cli(*build_smoke_arguments(tmp_path, *overrides)) == 0
    workdirs, image = (tmp_path, smoke_run), draw_scene(2)[0]
    new_names, old_names = (read_run_model(path).parts["network"].keys() for path in workdirs)
    assert {name.split("/")[0] for name in new_names - old_names} == {"paths_2", "paths_3"}
    actual, expected = (pdfnet_jax.load(path / "model.safetensors")(image) for path in workdirs)
    np.testing.assert_allclose(actual, expected, atol=1e-6)
