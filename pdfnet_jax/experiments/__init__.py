"""The ablation studies of the PDF-Net paper and the low-rank paper."""
