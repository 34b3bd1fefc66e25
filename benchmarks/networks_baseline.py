"""The baselines of the network benchmarks: the PyTorch port, eager or compiled, and ONNX Runtime.

A `case_path` names a pickle of parameters, config and batch that `benchmarks.networks` writes.
"""

import os
import pickle

import numpy as np


def read_case(case_path):
    """Return the pickled parameters, config and batch."""
    return pickle.loads(case_path.read_bytes())


def set_up_inference(case_path, should_compile=False):
    """Return a workload that computes the logits of the batch in PyTorch."""
    import torch._inductor.config

    case, model, to_device, autocast = _load_port(case_path)
    torch._inductor.config.freezing = True  # Pack the weights once, at compile time.
    forward = torch.compile(model.eval(), disable=not should_compile)

    def run_workload():
        with torch.no_grad(), autocast:
            return forward(to_device(case.pixels)).float().cpu().numpy()

    return run_workload


def set_up_training(case_path, should_compile=False):
    """Return a workload that runs one AdamW step in PyTorch and returns its loss."""
    import torch

    case, model, to_device, autocast = _load_port(case_path)
    del case.params
    config, compute_loss = case.train, torch.compile(model.compute_loss, disable=not should_compile)
    trainable = {name: param for name, param in model.weights.items() if param.requires_grad}
    param_groups = [
        {
            "params": [param],
            "lr": config.learning_rate * (config.backbone_rate_factor if "backbone" in name else 1),
            "weight_decay": config.weight_decay * name.endswith("kernel"),
        }
        for name, param in trainable.items()
    ]
    optimizer = torch.optim.AdamW(param_groups, fused=True)

    def run_workload():
        optimizer.zero_grad()
        with autocast:
            pixels, targets = to_device(case.pixels), to_device(case.masks) / 255
            loss = compute_loss(pixels, targets, config.iou_weight)
        loss.backward()
        if config.clip_norm:
            torch.nn.utils.clip_grad_norm_(trainable.values(), config.clip_norm, foreach=True)
        optimizer.step()
        return loss.item()

    return run_workload


def export_onnx(case_path):
    """Export the PyTorch port to ONNX, and return the file's path."""
    import torch

    case, model, to_device, _ = _load_port(case_path)
    inputs, onnx_path = (to_device(case.pixels).float(),), case_path.with_suffix(".onnx")
    torch.onnx.export(model.eval(), inputs, onnx_path, input_names=["pixels"], verbose=False)
    return onnx_path


def set_up_onnx_inference(onnx_path, case_path):
    """Return a workload that computes the logits of the batch in ONNX Runtime, on the CPU."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(onnx_path, options, ["CPUExecutionProvider"])
    pixels = read_case(case_path).pixels.astype(np.float32)
    return lambda: session.run(None, {"pixels": pixels})[-1]


def _load_port(case_path):
    """Return the case, its model, a function from arrays to tensors, and the autocast context."""
    import torch

    from benchmarks.pytorch_port import PDFNetPort

    case = read_case(case_path)
    device = "cuda" if case.use_gpu else "cpu"
    torch.backends.cudnn.benchmark = True
    autocast = torch.autocast(device, torch.bfloat16, enabled=case.train.precision == "bfloat16")
    return case, PDFNetPort(case).to(device), lambda x: torch.as_tensor(x, device=device), autocast
