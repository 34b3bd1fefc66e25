"""Multiscale low-rank saliency (Zhang and He, 2020), as pure functions for `jit` and `vmap`.

All array shapes are static. Equation numbers are the paper's. The manual's page on the low-rank
method lists which forms and constants are reconstructed.

| Equations | Step | Function |
|---|---|---|
| | Superpixels | `segmentation.slic`, `segmentation.watershed` |
| | Handcrafted features | `features.compute_pixel_features` |
| 1-3 | Feature transform T | `transform.learn_transform` |
| 4 | Region proposals | `proposals.select_proposals` |
| 5-7 | Region optimization | `proposals.optimize_regions` |
| 8-10 | Deep features | `deep_features.extract_crop_features` |
| 11-13, 26 | PCA, explained variance | `contrast.fit_pca` |
| 14 | Contrast | `contrast.compute_contrast` |
| 15 | Center prior | `priors.compute_center_prior` |
| 16, 19 | Map and fusion weight of each scale | `pipeline.compute_multiscale_maps` |
| | FCN prior | `priors.compute_fcn_prior` |
| 17 | Low-rank and sparse decomposition | `robust_pca` |
| 18 | Saliency of the sparse part | `pipeline.compute_sparse_map` |
| 20, 21 | Cellular automata fusion | `fuse_automata` |
"""

from pdfnet_jax.lowrank.automata import fuse_automata
from pdfnet_jax.lowrank.rpca import robust_pca

__all__ = ["fuse_automata", "robust_pca"]
