"""Inference: predictors, sliding-window and multiscale pipelines, batch jobs, and export."""
