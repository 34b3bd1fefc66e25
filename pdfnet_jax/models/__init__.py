"""PDF-Net, FCN and their backbones as Flax modules, the model file, and the shipped weights."""
