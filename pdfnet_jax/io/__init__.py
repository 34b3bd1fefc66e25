"""Readers of raster, image, mask and vector files, and the output writer."""
