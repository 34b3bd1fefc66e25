"""With `--import`, makes a subprocess keep its data set on its simulated devices."""

from pdfnet_jax.train import input_pipeline

input_pipeline.get_memory_limit = lambda _: 2**30
