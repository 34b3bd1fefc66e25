"""The public Python API: `load`, `fit` and `score`."""

import logging
import pickle
from importlib.metadata import version

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import pdfnet_jax
from pdfnet_jax import InputError
from pdfnet_jax.config import parse_overrides
from pdfnet_jax.data.synthetic import draw_scene
from pdfnet_jax.train.recipe import load_recipe
from pdfnet_jax.train.run_config import Config
from tests.helpers import build_tiny_arguments, evaluate_maps, read_run_model, run_cli, save_image
from tests.tiny import TINY

CONFIG = {"extends": "smoke"} | parse_overrides(Config, TINY)
PAIRS = [draw_scene(seed, (48, 64)) for seed in range(6)]
MASKS = [mask for _, mask in PAIRS]
IMAGE_BATCH = np.stack([draw_scene(seed, (64, 64))[0] for seed in (1, 2)])


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def detector(tiny_run):
    """A network detector after a pickle round trip."""
    return pickle.loads(pickle.dumps(pdfnet_jax.load(tiny_run / "model.safetensors")))


@pytest.fixture(scope="module")
def pixels():
    return jnp.asarray(IMAGE_BATCH, jnp.float32)


@pytest.fixture(scope="module")
def logits(detector, pixels):
    return detector.apply(detector.params, pixels)


def test_apply_matches_detector_call(detector, logits):
    np.testing.assert_allclose(jax.nn.sigmoid(logits[1]), detector(IMAGE_BATCH[1]), atol=1e-5)


def test_apply_supports_vmap(detector, pixels, logits):
    actual = jax.vmap(detector.apply, (None, 0))(detector.params, pixels)
    np.testing.assert_allclose(actual, logits, rtol=0, atol=1e-4)


def test_apply_matches_flax_module(detector, pixels, logits):
    actual = jax.jit(detector.module.apply)(detector.variables, detector.network.scaling(pixels))
    np.testing.assert_allclose(actual, logits, atol=1e-4)


def test_apply_supports_grad(detector, pixels):
    gradients = jax.grad(lambda params: detector.apply(params, pixels).mean())(detector.params)
    np.testing.assert_allclose(gradients["head/logits/bias"], [0.25] * 4, atol=1e-5)


def test_apply_rejects_channels_first(detector, pixels):
    with pytest.raises(InputError, match=r"pixels.*64, 64, 3\).*\(2, 3, 64, 64\)"):
        detector.apply(detector.params, pixels.transpose(0, 3, 1, 2))


def test_fit_on_arrays_matches_cli_on_files(tmp_path):
    for index, (image, mask) in enumerate(PAIRS):
        directory = tmp_path / "pairs" / ("val" if index > 3 else "train")
        save_image(directory / f"images/{index}.png", image)
        save_image(directory / f"masks/{index}.png", mask)
    assert run_cli(*build_tiny_arguments("cli-run", "train.steps=2"), "--data", "pairs") == 0
    images = [image for image, _ in PAIRS]
    train_pairs = [
        (Image.fromarray(images[0]), Image.fromarray(MASKS[0])),
        (jnp.asarray(images[1]), MASKS[1].astype(np.float32)[..., None]),
        (images[2].transpose(2, 0, 1), MASKS[2].astype(np.int64)),
        ("pairs/train/images/3.png", tmp_path / "pairs/train/masks/3.png"),
    ]
    config = CONFIG | {"train.steps": np.int64(2)}
    detector = pdfnet_jax.fit(config, iter(train_pairs), validation=PAIRS[4:])
    expected = read_run_model(tmp_path / "cli-run").parts["network"]
    chex.assert_trees_all_equal(detector.params, expected)


def test_fit_logs_model_path(capsys, caplog, monkeypatch):
    # Undo the logging setup of any CLI call in an earlier test.
    caplog.set_level(logging.NOTSET, logger="pdfnet_jax")
    monkeypatch.setattr(logging.getLogger("pdfnet_jax"), "handlers", [])
    pdfnet_jax.fit(CONFIG | {"train.steps": 0}, [PAIRS[0], PAIRS[3]])
    assert capsys.readouterr().err.endswith(" runs/fit-1/model.safetensors\n")


def test_fit_uses_next_free_workdir(tmp_path):
    (tmp_path / "runs/fit-1").mkdir(parents=True)
    pdfnet_jax.fit(CONFIG | {"train.steps": 0}, [PAIRS[0], PAIRS[3]])
    assert read_run_model(tmp_path / "runs/fit-2").provenance["step"] == 0


@pytest.mark.parametrize(
    ("pairs", "pattern"),
    [
        ([], "training pair"),
        ("pairs", r"data\.source"),
        ([image for image, _ in PAIRS], "pair 0.*tuple"),
        ([*PAIRS, (PAIRS[0][0], MASKS[0][1:])], "mask 6.*64 x 47"),
        ([(PAIRS[0][0], MASKS[0] - 0.5)], r"mask 0.*-0\.5.*0\.5"),
        ([(np.zeros(3), MASKS[0])], "image 0.*shape"),
    ],
)
def test_fit_rejects_invalid_pairs(pairs, pattern):
    with pytest.raises(InputError, match=pattern):
        pdfnet_jax.fit(CONFIG, pairs)


def test_dict_config_matches_toml_file(tmp_path):
    toml = 'extends = "smoke"\ntrain.seed = 3\n[stages.a]\n[stages.b]\ntrain.steps = 5'
    (path := tmp_path / "two-stages.toml").write_text(toml)
    stages = {"a": {}, "b": {"train.steps": 5}}
    assert load_recipe({"extends": "smoke", "train.seed": 3, "stages": stages}) == load_recipe(path)


def test_dict_config_suggests_key_for_typo():
    with pytest.raises(InputError, match=r"train\.steps"):
        load_recipe({"train": {"step": 1}})


@pytest.fixture
def saliency_maps():
    """A noisy map for each of `MASKS`. The first has half the resolution."""
    rng = np.random.default_rng(0)
    maps = [0.6 * mask + 0.3 * rng.random(mask.shape) for mask in MASKS]
    return [maps[0][::2, ::2], *maps[1:]]


def test_score_on_arrays_matches_cli_on_files(tmp_path, saliency_maps):
    for index, (saliency, mask) in enumerate(zip(saliency_maps, MASKS, strict=True)):
        save_image(tmp_path / f"maps/{index}.png", np.rint(255 * saliency).astype(np.uint8))
        save_image(tmp_path / f"masks/{index}.png", mask)
    actual = pdfnet_jax.score(saliency_maps, np.stack(MASKS))
    expected = evaluate_maps(["maps"], "masks")["maps"]
    assert actual == {name: expected[name] for name in actual}


def test_score_without_stretch_keeps_map_values():
    metrics = pdfnet_jax.score([MASKS[0] / 255], MASKS[:1], stretch=False)
    assert metrics["mae"] == pytest.approx(MASKS[0].mean() * 254 / 255)


def test_score_rejects_mismatched_counts(saliency_maps):
    with pytest.raises(InputError, match=r"(?=.*maps)(?=.*masks)(?=.*6)(?=.*5)"):
        pdfnet_jax.score(saliency_maps, MASKS[1:])


def test_score_rejects_negative_values(saliency_maps):
    with pytest.raises(InputError, match=r"map 0.*-0\."):
        pdfnet_jax.score([saliency_maps[1] - 0.5], MASKS[:1])


def test_version_attribute_matches_distribution():
    assert pdfnet_jax.__version__ == version("pdfnet-jax")


def test_version_option_matches_distribution(capsys):
    with pytest.raises(SystemExit, match="0"):
        run_cli("--version")
    assert capsys.readouterr().out == f"pdfnet {version('pdfnet-jax')}\n"


def test_api_reference_lists_public_names(pytestconfig):
    lines = (pytestconfig.rootpath / "docs/reference/api.md").read_text().splitlines()
    assert [name for name in pdfnet_jax.__all__ if f"::: pdfnet_jax.{name}" not in lines] == []
