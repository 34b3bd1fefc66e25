"""Seeded weights in PyTorch's layout, which the tests and make_timm.py both generate."""

import hashlib
import math

import numpy as np

IMAGES = np.random.default_rng(0).standard_normal((1, 64, 64, 3), np.float32)


def generate_weights(shapes):
    rng, weights = np.random.default_rng(0), {}
    for name, shape in sorted(shapes.items()):
        values = rng.standard_normal(shape, np.float32)
        if len(shape) > 1:
            weights[name] = values / np.float32(math.prod(shape[1:]) ** 0.5)
        else:
            weights[name] = 0.1 * values + name.endswith(("weight", "running_var", "gamma"))
    return weights


def hash_sizes(shapes):
    sizes = sorted((name, math.prod(shape)) for name, shape in shapes.items())
    return hashlib.sha256(repr(sizes).encode()).hexdigest()[:16]
