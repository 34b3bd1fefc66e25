import runpy

import pytest

from pdfnet_jax.models.source_hash import hash_source

SOURCE = '''
from flax import linen as nn

SLOPE = 0.1
EPOCHS = 5

def activate(x):
    return nn.leaky_relu(x, SLOPE)

class Block(nn.Module):
    rate: float = 0.25

    @nn.compact
    def __call__(self, x):
        """Apply the block."""
        return activate(nn.Dense(4)(x))  # No residual.

class Model(nn.Module):
    depth: int = 2
    widths: tuple = (8, 16)

    @property
    def gain(self):
        return 7

    @nn.compact
    def __call__(self, x):
        return self.gain * sum(Block()(x) for _ in range(self.depth))

model = Model(depth=3)
'''


@pytest.fixture
def is_hash_changed(tmp_path):
    def hash_file(name, source):
        (path := tmp_path / f"{name}.py").write_text(source)
        return hash_source(runpy.run_path(str(path), run_name=name)["model"])

    def compare_hashes(old_text, new_text):
        assert old_text in SOURCE
        return hash_file("first", SOURCE) != hash_file("second", SOURCE.replace(old_text, new_text))

    return compare_hashes


@pytest.mark.parametrize(
    "edit",
    [
        ("sum(", "max("),
        ("Dense(4)(x)", "Dense(4)(-x)"),
        ("leaky_relu", "elu"),
        ("SLOPE = 0.1", "SLOPE = 0.2"),
        ("0.25", "0.5"),
        ("(8, 16)", "(8, 32)"),
        ("return 7", "return 6"),
        ("depth=3", "depth=4"),
    ],
)
def test_hash_covers_code_that_component_uses(is_hash_changed, edit):
    assert is_hash_changed(*edit)


@pytest.mark.parametrize(
    "edit",
    [
        ("No residual.", "Another comment."),
        ("Apply the block.", "Another docstring."),
        ("(x, SLOPE)", "(\n        x,\n        SLOPE,\n    )"),
        ("EPOCHS = 5", "\n\nEPOCHS = 50"),
    ],
)
def test_hash_ignores_comments_formatting_and_other_code(is_hash_changed, edit):
    assert not is_hash_changed(*edit)
