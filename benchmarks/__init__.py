"""Benchmarks of pdfnet-jax against baselines. The manual's speed page has the results.

JAX, GDAL and the baselines are imported inside the setup functions, which run in worker processes.
Otherwise they would count toward every implementation's peak memory.
"""
