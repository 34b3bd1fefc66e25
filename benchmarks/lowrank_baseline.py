"""The baseline of the low-rank benchmarks: `lowrank-classic` in scikit-image and NumPy.

`pdfnet_jax.lowrank` documents each stage.
"""

import numpy as np
from PIL import Image
from scipy import ndimage, sparse, special
from scipy.spatial.distance import cdist
from skimage import color, filters, segmentation

from pdfnet_jax.lowrank.features import build_log_gabor_filters, build_steerable_filters

_SIZE = 240
_FILTER_BANK = np.concatenate([build_steerable_filters(_SIZE), build_log_gabor_filters(_SIZE)])
_PIXEL_CENTERS = (np.dstack(np.indices((_SIZE, _SIZE))) + 0.5) / _SIZE


def predict_file(image_path, map_path):
    """Read an image, and write its saliency map at the same size."""
    with Image.open(image_path) as image:
        resized = image.convert("RGB").resize((_SIZE, _SIZE), Image.Resampling.BILINEAR)
        saliency = _compute_saliency(np.asarray(resized) / 255)
        map_image = Image.fromarray(np.uint8(255 * saliency + 0.5))
        map_image.resize(image.size, Image.Resampling.BILINEAR).save(map_path, compress_level=3)


def compute_sparse_part(data, sparsity, tolerance=3e-4):
    """Return the sparse part of the robust PCA of `data`, by inexact ALM with a full SVD."""
    spectral_norm = np.linalg.norm(data, 2)
    dual, mu = data / max(spectral_norm, np.abs(data).max() / sparsity), 1.25 / spectral_norm
    low_rank = np.zeros_like(data)
    for _ in range(40):
        target = data - low_rank + dual / mu
        sparse_part = target - target.clip(-sparsity / mu, sparsity / mu)
        u, singular_values, vt = np.linalg.svd(data - sparse_part + dual / mu, full_matrices=False)
        low_rank = (u * (singular_values - 1 / mu).clip(0)) @ vt
        residual = data - low_rank - sparse_part
        dual, mu = dual + mu * residual, 1.5 * mu
        if np.linalg.norm(residual) <= tolerance * np.linalg.norm(data):
            break
    return sparse_part


def fuse_automata(maps, weights):
    """Fuse `maps` with 8 steps of weighted multi-layer cellular automata."""
    probabilities = [(_normalize_min_max(x) + 0.001) / 1.002 for x in maps]
    thresholds = special.logit([filters.threshold_otsu(x) for x in probabilities])[:, None, None]
    logits = special.logit(probabilities)
    for _ in range(8):
        votes = weights[:, None, None] * np.sign(logits - thresholds)
        logits += 0.15 * (votes.sum(axis=0) - votes)
    return _normalize_min_max(sum(map(_normalize_min_max, special.expit(logits))))


class _Regions:
    def __init__(self, labels):
        self.labels = np.unique(labels, return_inverse=True)[1].reshape(labels.shape)
        flat = self.labels.ravel()
        self.areas = np.bincount(flat)
        self.pooling = sparse.csr_array((1 / self.areas[flat], (flat, np.arange(flat.size))))
        touches = np.zeros((len(self.areas),) * 2, bool)
        touches[self.labels[1:], self.labels[:-1]] = True
        touches[self.labels[:, 1:], self.labels[:, :-1]] = True
        self.adjacency = (touches | touches.T) & ~np.eye(len(touches), dtype=bool)

    def compute_means(self, values):
        return self.pooling @ values.reshape(_SIZE * _SIZE, *values.shape[2:])

    def compute_distances(self, values):
        means = self.compute_means(values)
        return cdist(means, means)

    def pool_features(self, pixel_features):
        means = self.compute_means(pixel_features)
        means[:, :3] = 1.5 * (means[:, :3] - 1.2 * np.median(means[:, :3], axis=0))
        return means


def _compute_saliency(image):
    lab, gray = color.rgb2lab(image), image @ (0.299, 0.587, 0.114)
    pixel_features = _compute_pixel_features(image, gray)
    coarse, prior_regions = (_Regions(segmentation.slic(image, count, 20)) for count in (100, 256))
    gradient = filters.sobel(filters.gaussian(gray, 1))
    prior = _compute_boundary_prior(lab, prior_regions)

    coarse_features = coarse.pool_features(pixel_features)
    mean, std = coarse_features.mean(axis=0), coarse_features.std(axis=0) + 1e-6
    components = np.linalg.svd((coarse_features - mean) / std, full_matrices=False)[2][:20].T

    def compute_map(regions, selected):
        features = regions.pool_features(pixel_features)
        points = [(x - mean) / std @ components for x in (features, coarse_features)]
        scores = selected * cdist(*points).mean(axis=1) * regions.compute_means(prior)
        return (scores / max(scores.max(), 1e-6))[regions.labels]

    maps, weights = [compute_map(coarse, True)], [1.0]
    for regions in (_segment_watershed(gradient, 16), _segment_watershed(gradient, 20)):
        selected = _select_proposals(maps[-1], regions, np.dstack([image, lab / 100]))
        if selected.any():
            maps.append(compute_map(regions, selected))
            weights.append(weights[-1] + (1 - selected.sum() / (selected @ regions.areas)))
        else:
            maps.append(maps[-1])
            weights.append(weights[-1])
    data = regions.pool_features(pixel_features).T * regions.compute_means(prior).clip(0.05)
    sparse_part = compute_sparse_part(data, data.shape[1] ** -0.5)
    maps.append(np.abs(sparse_part).sum(axis=0)[regions.labels])
    fused = fuse_automata(maps, np.r_[np.divide(weights, np.mean(weights)), 1])
    return _postprocess_map(fused, lab)


def _compute_pixel_features(image, gray):
    responses = np.abs(np.fft.ifft2(np.fft.fft2(gray - gray.mean()) * _FILTER_BANK))
    maxima = responses.max((1, 2), keepdims=True).clip(1e-6)
    responses *= np.repeat([0.25, 1], [12, 36])[:, None, None] / maxima
    hue_and_saturation = color.rgb2hsv(image)[..., :2] - (0.5, 0)
    rgb = map(_normalize_min_max, np.moveaxis(image, -1, 0))
    return np.dstack([*rgb, hue_and_saturation, np.moveaxis(responses, 0, -1)])


def _segment_watershed(gradient, grid_size):
    cell_size = _SIZE // grid_size
    cells = gradient.reshape(grid_size, cell_size, grid_size, cell_size).swapaxes(1, 2)
    minima = cells.reshape(grid_size, grid_size, -1).argmin(-1)
    rows, columns = np.indices((grid_size, grid_size)) * cell_size + np.divmod(minima, cell_size)
    markers = np.zeros(gradient.shape, int)
    markers[rows, columns] = np.arange(1, grid_size**2 + 1).reshape(grid_size, grid_size)
    return _Regions(segmentation.watershed(gradient, markers))


def _compute_boundary_prior(lab, regions):
    distances, labels, adjacency = regions.compute_distances(lab), regions.labels, regions.adjacency
    is_on_border = np.isin(np.arange(len(distances)), np.r_[labels[[0, -1]], labels.T[[0, -1]]])
    has_edge = adjacency | np.outer(is_on_border, is_on_border)
    noise_level = np.where(adjacency, distances, np.inf).min(axis=1).mean()
    edge_costs = sparse.csr_array(has_edge * (distances - noise_level).clip(1e-9))
    affinity = np.exp(-0.5 * (sparse.csgraph.shortest_path(edge_costs) / 4) ** 2)
    background = 1 - np.exp(-0.5 * (affinity @ is_on_border) ** 2 / affinity.sum(axis=1))
    spatial_weights = np.exp(-0.5 * (regions.compute_distances(_PIXEL_CENTERS) / 0.4) ** 2)
    foreground = _normalize_min_max((distances * spatial_weights) @ background)
    foreground *= foreground > foreground.mean()
    is_within_two_hops = has_edge | (np.float32(adjacency) @ np.float32(adjacency) > 0)
    smoothness = is_within_two_hops * (np.exp(-0.5 * (distances / 10) ** 2) + 0.1)
    system = np.diag(smoothness.sum(axis=1) + 5 * background + foreground + 1e-4) - smoothness
    return _normalize_min_max(np.linalg.solve(system, foreground))[labels]


def _select_proposals(previous_map, regions, colors):
    bin_indices = (previous_map * 10).astype(int).clip(0, 9)
    histogram = np.bincount(bin_indices.ravel(), minlength=10) / bin_indices.size
    mode_index = np.where((histogram < 0.9) | (np.arange(10) == 0), histogram, -1).argmax()
    proposals = regions.compute_means(bin_indices > mode_index) > 0.5
    distances = regions.compute_distances(colors)
    pair_masks = (
        proposals & ~np.eye(len(proposals), dtype=bool),
        regions.adjacency & ~proposals,
        regions.adjacency & proposals,
    )
    with np.errstate(invalid="ignore"):
        to_proposals, to_background, to_adjacent_proposals = (
            (distances * mask).sum(1) / mask.sum(1) for mask in pair_masks
        )
    updated = np.where(
        proposals, ~(to_proposals > to_background), to_background > to_adjacent_proposals
    )
    return updated if updated.any() else proposals


def _postprocess_map(fused, lab):
    ranges = np.ptp(lab, (0, 1)).clip(36)
    quantized = ((lab - lab.min((0, 1))) / ranges * 12).astype(int).clip(0, 11)
    bin_indices, prior = quantized @ (144, 12, 1), ndimage.gaussian_filter(fused, 0.02 * _SIZE)

    def compute_joint_probability(class_prior, class_weights):
        counts = np.bincount(bin_indices.ravel(), class_weights.ravel())
        return class_prior * counts[bin_indices] / max(class_weights.sum(), 1e-6)

    foreground = compute_joint_probability(prior, fused)
    background = compute_joint_probability(1 - prior, 1 - fused)
    saliency = ndimage.gaussian_filter(foreground / (foreground + background + 1e-12), 0.7)
    background_color = np.tensordot(1 - saliency, lab, 2) / (1 - saliency).sum()
    distances = np.linalg.norm(lab - background_color, axis=-1)
    foreground_distance = np.average(distances, weights=saliency**2 + 1e-12)
    contrast = foreground_distance - np.average(distances, weights=1 - saliency)
    return saliency * np.clip(contrast / 4 - 1, 0, 1)


def _normalize_min_max(x):
    return (x - x.min()) / max(np.ptp(x), 1e-6)
