"""Arrays, windows, georeferences, bands and nodata. No module here performs I/O."""
