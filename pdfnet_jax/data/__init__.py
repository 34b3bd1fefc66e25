"""Pair discovery, training data, augmentation, TFDS builds and dataset checks."""
