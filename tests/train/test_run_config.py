import pytest

from pdfnet_jax import InputError
from pdfnet_jax.config import flatten_keys, to_dict
from pdfnet_jax.train.recipe import load_config, load_recipe
from pdfnet_jax.train.run_config import Config, resolve_epochs

# Run directories and model files store these keys, so none may be renamed or removed.
STORED_KEYS = {
    "model": """architecture size overview_size backbone path_widths compression_kernel
        normalize_features attention_paths head head_width dense_connections dense_units
        cross_path_connections down_up refiner_widths refiner_resolution fcn_stride""",
    "data": "source dataset pairs tfds_dir bands mask_objects mask_void validation_share",
    "augment": """flips_and_turns warp_probability max_zoom max_shift colour_jitter draft_shift
        source_size antialias mask_sharpness zoom_out_probability zoom_out_range crop_probability
        crop_range crop_max_foreground copy_paste_probability colour_jitter_probability
        blur_probability max_blur noise_probability max_noise function""",
    "train": """steps batch_size accumulation seed start_from backbone_weights frozen optimizer
        momentum learning_rate backbone_rate_factor schedule warmup_share weight_decay clip_norm
        loss iou_weight edge_weight teacher teacher_backbone_weights teacher_weight made_up_images
        refiner_chip precision log_every checkpoint_every export_checkpoint
        epochs adam_b2 lora_rate_factor
        polynomial_power milestones step_factor weight_decay_mask ema_decay initial_bias
        structure_window auxiliary_weight coarse_weight crop_size scales data_memory_fraction""",
    "output": "dtype changes_only",
}


def test_config_keys_match_stored_format():
    actual = {section: set(values) for section, values in to_dict(Config()).items()}
    assert actual == {section: set(keys.split()) for section, keys in STORED_KEYS.items()}


def test_config_keys_are_documented(pytestconfig):
    (page_path,) = (pytestconfig.rootpath / "docs").rglob("configuration.md")
    page = page_path.read_text()
    assert [key for key in flatten_keys(to_dict(Config())) if f"`{key}`" not in page] == []


@pytest.mark.parametrize(
    ("override", "pattern"),
    [
        ("train.schedule=poly", "train.schedule.*constant, cosine, polynomial, step, got 'poly'"),
        ("model.fcn_stride=4", "model.fcn_stride.*8, 16, 32, got 4"),
        ("model.architecture=unt", "pdfnet, fcn.*register_model"),
        ("augment.function=missing", "register_augmentation"),
        ("augment.antialias=yes", "true, false"),
        ("train.structure_window=30", "train.structure_window"),
        ("train.crop_size=96", "model.refiner_widths"),
        ("train.coarse_weight=1", "model.refiner_widths"),
        ("train.ema_decay=1", "train.ema_decay"),
        ("train.scales=[]", "train.scales"),
    ],
)
def test_invalid_value_error_names_valid_values(override, pattern):
    with pytest.raises(InputError, match=pattern):
        load_config("smoke", [override])


def test_teacher_rejects_copy_paste():
    with pytest.raises(InputError, match=r"train\.teacher.*augment\.copy_paste_probability"):
        load_config("smoke", ["train.teacher=large", "augment.copy_paste_probability=0.1"])


@pytest.mark.parametrize(("overrides", "expected"), [([], 9), (["train.steps=4"], 4)])
def test_latest_length_key_takes_precedence(overrides, expected):
    (config,) = load_recipe({"extends": "smoke", "train.epochs": 2}, overrides).values()
    assert resolve_epochs(config, pair_count=35).train.steps == expected


def test_scales_round_to_backbone_stride():
    config = load_config("smoke", ["model.size=352", "train.scales=[0.75,1,1.25]"])
    assert [config.get_sample_size(scale) for scale in config.train.scales] == [256, 352, 448]
    assert config.source_size == 448
