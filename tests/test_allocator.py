import platform
import subprocess
import sys

import pytest

# Prints the growth of the resident set size, as a multiple of one call's temporary buffers.
_REPEATED_CALLS_SCRIPT = """
from pdfnet_jax.allocator import tune_memory
tune_memory()
import time, jax, jax.numpy as jnp

def read_rss_bytes():
    return 1024 * int(open("/proc/self/status").read().split("VmRSS:")[1].split()[0])

def reduce_outer_product(x):
    return jax.lax.optimization_barrier(jnp.sin(x[:, None] * x[None])).max()

x = jnp.ones(8000)
compiled = jax.jit(reduce_outer_product).lower(x).compile()
initial_rss = read_rss_bytes()
results = [compiled(x).block_until_ready() for _ in range(12)]
time.sleep(1)
print((read_rss_bytes() - initial_rss) / compiled.memory_analysis().temp_size_in_bytes)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_tune_memory_bounds_rss_growth():
    growth_ratio = float(subprocess.check_output([sys.executable, "-c", _REPEATED_CALLS_SCRIPT]))
    assert growth_ratio < 2
