"""Training: configs and recipes, the step and the loop, checkpoints and multi-host runs."""
