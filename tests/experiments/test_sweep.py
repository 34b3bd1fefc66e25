import pytest

from pdfnet_jax import InputError
from pdfnet_jax.experiments.sweep import plan_sweep


def test_plan_sweep_crosses_grid_and_seeds():
    grid = {"train.learning_rate": [1e-3, 1e-5], "model.down_up": [True, False]}
    runs = plan_sweep("smoke", grid=grid, seeds=[3, 4])
    actual = {
        (r.config.train.learning_rate, r.config.model.down_up, r.config.train.seed) for r in runs
    }
    assert actual == {(r, d, s) for r in (1e-3, 1e-5) for d in (True, False) for s in (3, 4)}
    assert len({run.directory for run in runs}) == 8
    assert runs[0].method == runs[1].method == "learning_rate=0.001, down_up=true"


def test_plan_sweep_directories_do_not_depend_on_grid_order():
    grid = {"train.steps": [1, 2], "train.frozen": [[], ["backbone"]]}
    first, second = (plan_sweep("smoke", grid=g) for g in (grid, dict(reversed(grid.items()))))
    assert {r.directory: r.config for r in first} == {r.directory: r.config for r in second}


def test_plan_sweep_keeps_path_values_inside_workdir():
    runs = plan_sweep("smoke", grid={"data.source": ["../a/b", "../a_b"]})
    assert len({run.directory.name for run in runs}) == 2
    assert all(len(run.directory.parts) == 1 for run in runs)


@pytest.mark.parametrize("grid", [{"train.seed": [0]}, {"train.steps": []}, {"train.loss": "bce"}])
def test_plan_sweep_rejects_invalid_grid(grid):
    with pytest.raises(InputError, match=f"`grid`.*{next(iter(grid))}"):
        plan_sweep("smoke", grid=grid)
