"""Batched image transforms: the four augmentations, and HOG features."""

import functools
import math

import numpy as np
import torch
from torch.nn import functional

# Strengths, in coordinates from -1 to 1.
SHEAR, ZOOM, SHIFT, PERSPECTIVE, ELASTIC = 0.25, 0.12, 0.1, 0.15, 0.08
FIELD = 4
HOG_CELLS, HOG_ORIENTATIONS = 4, 9


def augment(images: torch.Tensor, random: np.random.Generator) -> torch.Tensor:
    """Shear, crop, perspective skew and elastic distortion, each on half of the images, resampled once."""
    count, _, height, width = images.shape
    sheared, cropped, skewed, distorted = random.random((4, count, 1)) < 0.5
    matrix = np.tile(np.eye(3), (count, 1, 1))
    matrix[:, [0, 1], [1, 0]] = sheared * random.uniform(-SHEAR, SHEAR, (count, 2))
    matrix[:, :2] *= 1 - (cropped * random.uniform(0, ZOOM, (count, 1)))[..., None]
    matrix[:, :2, 2] = cropped * random.uniform(-SHIFT, SHIFT, (count, 2))
    matrix[:, 2, :2] = skewed * random.uniform(-PERSPECTIVE, PERSPECTIVE, (count, 2))
    field = distorted[..., None] * random.uniform(-ELASTIC, ELASTIC, (count, 2, FIELD**2))

    points, interpolation = _grid(height, width)
    moved = torch.from_numpy(matrix).float() @ points
    grid = moved[:, :2] / moved[:, 2:] + torch.from_numpy(field).float() @ interpolation
    grid = grid.transpose(1, 2).reshape(count, height, width, 2)
    return functional.grid_sample(images, grid, align_corners=True)


@functools.cache
def _grid(height: int, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Homogeneous pixel coordinates, and the matrix that spreads a coarse field over the pixels."""
    y, x = torch.meshgrid(torch.linspace(-1, 1, height), torch.linspace(-1, 1, width), indexing="ij")
    basis = torch.eye(FIELD**2).view(-1, 1, FIELD, FIELD)
    spread = functional.interpolate(basis, (height, width), mode="bicubic", align_corners=True)
    return torch.stack([x, y, torch.ones_like(x)]).flatten(1), spread.flatten(1)


def with_hog(images: torch.Tensor) -> torch.Tensor:
    """The flattened pixels, followed by a unit-length histogram of gradient directions for each cell."""
    count, _, height, width = images.shape
    grey = functional.pad(images.mean(1), (1, 1, 1, 1))
    dx, dy = grey[:, 1:-1, 2:] - grey[:, 1:-1, :-2], grey[:, 2:, 1:-1] - grey[:, :-2, 1:-1]
    direction = (torch.atan2(dy, dx) * (HOG_ORIENTATIONS / math.pi) + HOG_ORIENTATIONS).long()
    rows, columns = (torch.arange(side) * HOG_CELLS // side for side in (height, width))
    bins = (rows[:, None] * HOG_CELLS + columns) * HOG_ORIENTATIONS + direction % HOG_ORIENTATIONS
    histograms = torch.zeros(count, HOG_CELLS**2 * HOG_ORIENTATIONS)
    histograms.scatter_add_(1, bins.flatten(1), torch.hypot(dx, dy).flatten(1))
    cells = functional.normalize(histograms.view(count, -1, HOG_ORIENTATIONS), dim=2, eps=1e-3)
    return torch.cat([images.flatten(1), cells.flatten(1)], 1)
