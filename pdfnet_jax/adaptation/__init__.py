"""`pdfnet adapt`: from scenes and label files to an adapted model."""
