"""Benchmarks of network inference and training against the PyTorch port."""

import pickle
from dataclasses import asdict
from functools import partial
from types import SimpleNamespace

import numpy as np
from PIL import Image

from benchmarks import networks_baseline as baseline
from benchmarks.benchmark import Benchmark, call_in_subprocess, run_pdfnet

# Without augmentation and with a constant learning rate, all implementations have the same losses.
_DETERMINISTIC_OVERRIDES = [
    "augment.flips_and_turns=false",
    "augment.warp_probability=0.0",
    "augment.colour_jitter=0.0",
    "train.schedule=constant",
    "train.warmup_share=0.0",
    "train.learning_rate=1e-5",
]
_INITIALIZATION_OVERRIDES = {
    "paper": ["train.backbone_weights=random"],
    "light": ["stage_order=['sparse']", "train.start_from=light"],
}


def build_inference_benchmark(preset, batch_size, config):
    """Benchmark one forward pass of the network of `preset`."""
    write_case = partial(_write_case, should_merge_lora=True)
    case_path = call_in_subprocess(write_case, preset, batch_size, config)
    implementations = _list_implementations(_set_up_inference, baseline.set_up_inference)
    is_float32 = config.precision == "float32"
    if is_float32:  # The CPU provider of ONNX Runtime has no bfloat16 matmul.
        port_path = call_in_subprocess(baseline.export_onnx, case_path)
        implementations["ONNX Runtime"] = partial(baseline.set_up_onnx_inference, port_path)
    if is_float32 and preset == "light":
        export_path = config.scratch_directory / "light.onnx"
        run_pdfnet("export", "--out", export_path)
        set_up = partial(baseline.set_up_onnx_inference, export_path)
        implementations["ONNX Runtime, pdfnet export"] = set_up
    title = f"{preset}, inference, batch of {batch_size}"
    return _build_benchmark(title, implementations, case_path, 1e-4 if is_float32 else 5e-2)


def build_training_benchmark(preset, batch_size, config):
    """Benchmark one training step of `preset`.

    The losses of the second step are compared. They depend on all gradients of the first step, and
    on the optimizer.
    """
    case_path = call_in_subprocess(_write_case, preset, batch_size, config)
    implementations = _list_implementations(_set_up_training, baseline.set_up_training)
    implementations["pdfnet-jax input pipeline only"] = _set_up_input_pipeline
    title = f"{preset}, training step, batch of {batch_size}"
    tolerance = 5e-3 if config.precision == "float32" else 5e-2
    return _build_benchmark(title, implementations, case_path, tolerance)


def _list_implementations(set_up_jax, set_up_pytorch):
    return {
        "pdfnet-jax": set_up_jax,
        "PyTorch": set_up_pytorch,
        "torch.compile": partial(set_up_pytorch, should_compile=True),
    }


def _build_benchmark(title, implementations, case_path, tolerance):
    bound = {label: partial(set_up, case_path) for label, set_up in implementations.items()}
    return Benchmark(title, bound, tolerance)


def _write_case(preset, batch_size, config, should_merge_lora=False):
    """Pickle the parameters, the config and a batch in types that load without importing JAX."""
    from pdfnet_jax.models.layers import merge_lora
    from pdfnet_jax.train.initialization import initialize_train_state
    from pdfnet_jax.train.recipe import load_config
    from pdfnet_jax.train.tasks import create_task

    overrides = [
        *_DETERMINISTIC_OVERRIDES,
        *_INITIALIZATION_OVERRIDES[preset],
        f"train.batch_size={batch_size}",
        f"train.precision={config.precision}",
    ]
    run_config = load_config(preset, overrides)
    state, size = initialize_train_state(create_task(run_config)), (run_config.model.size,) * 2

    def read_batch(directory_name, mode):
        paths = sorted((config.data_directory / directory_name).iterdir())[:batch_size]
        return np.stack([Image.open(path).convert(mode).resize(size) for path in paths])

    case = SimpleNamespace(
        preset=preset,
        overrides=overrides,
        use_gpu=config.use_gpu,
        model=SimpleNamespace(**asdict(run_config.model)),
        train=SimpleNamespace(**asdict(run_config.train)),
        params=merge_lora(state.params) if should_merge_lora else state.params,
        frozen_names=set(state.frozen),
        pixels=read_batch("train-images", "RGB"),
        masks=read_batch("train-labels", "L"),
    )
    case_path = config.scratch_directory / "case.pickle"
    case_path.write_bytes(pickle.dumps(case))
    return case_path


def _set_up_inference(case_path):
    from pdfnet_jax.inference.network_predictor import build_network_predictor
    from pdfnet_jax.models.network import Network
    from pdfnet_jax.train.recipe import load_config

    case = baseline.read_case(case_path)
    network = Network(load_config(case.preset, case.overrides).model)
    predictor = build_network_predictor(network, case.params, precision=case.train.precision)
    return lambda: np.asarray(predictor.logits(case.pixels))


def _set_up_training(case_path):
    from pdfnet_jax.data.batches import Batch
    from pdfnet_jax.train.initialization import create_train_state
    from pdfnet_jax.train.recipe import load_config
    from pdfnet_jax.train.step import create_parallel_step
    from pdfnet_jax.train.tasks import create_task

    case = baseline.read_case(case_path)
    task = create_task(load_config(case.preset, case.overrides))
    run_step, state = create_parallel_step(task), create_train_state(task, case.params)
    del case.params  # A training run retains no copy of its initial parameters.

    def run_workload():
        nonlocal state
        state, output = run_step(state, Batch(case.pixels, case.masks))
        return float(output.loss)

    return run_workload


def _set_up_input_pipeline(case_path):
    """Set up batch sampling on the host and the preset's augmentation, as a real step has them."""
    import jax

    from pdfnet_jax.data.augment import augment_example
    from pdfnet_jax.data.batches import Example, TrainingData
    from pdfnet_jax.train.recipe import load_config

    case = baseline.read_case(case_path)
    example = Example("", case.pixels[0], case.masks[0], None, b"", 0.0, b"")
    data, batch_size = TrainingData([example] * 600, []), len(case.pixels)
    augment_config = load_config(case.preset).augment
    augment_batch = jax.jit(jax.vmap(partial(augment_example, config=augment_config)))
    keys = jax.random.split(jax.random.key(0), batch_size)

    def run_workload():
        jax.block_until_ready(augment_batch(keys, data.get_batch(0, size=batch_size, seed=0)))

    return run_workload
