import numpy as np


def draw_bar_grid(height, width):
    """Return bright bars on noise. Many of them cross window borders."""
    image = np.random.default_rng(0).integers(10, 60, (height, width, 3), np.uint8)
    for top in range(40, height - 40, 250):
        for left in range(30, width - 90, 330):
            image[top : top + 30, left : left + 90] = 250
    return image


# Without a dashboard the scheduler still has an HTTP server, on a fixed port by default.
LOOPBACK_CLUSTER_OPTIONS = {
    "host": "127.0.0.1",
    "protocol": "tcp",
    "threads_per_worker": 1,
    "dashboard_address": "127.0.0.1:0",
    "scheduler_kwargs": {"dashboard": False},
}
