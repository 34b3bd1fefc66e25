"""ORSSD, EORSSD and ORSI-4199 for TensorFlow Datasets. Importing this registers them as `orssd`."""

from tfds_orssd.tfds_orssd_dataset_builder import Orssd

__all__ = ["Orssd"]
