"""Evening out a weight matrix's drift over the directions of its inputs.

Inputs are far from white, so a few directions hold most of a drift. The sites all find those, and overshoot them
together, while the rest go unsent. Whitened, the largest values say more. A drift that is small beside its
weights overshoots nothing, and its strongest directions are its progress, so less of it is whitened. That share
is the matrix's *speed*. A slow drift also stays true for longer, so the steering lets it fade that much less.
"""

import functools

import torch

from mpifgm.tensors.devices import is_accelerator

_WIDEST_TILE, _NARROWEST_TILE = 64, 16  # of inputs that are whitened together, which bounds the work a value
# The sum of √p / (x + p) over these is near 1 / √(x + 0.03) from 0 to 30. Unlike an eigensolver, it never waits.
_POLES = (0.05, 0.7, 10.0)
_LARGE_STEP = 0.003  # A matrix that moves by this share in a batch has the full speed. Less slows gentle fine-tunes.
_LEAST_SPEED = 0.25


def _tile_width(inputs: int) -> int:
    """0 if no tile divides this many inputs."""
    return next((width for width in range(min(inputs, _WIDEST_TILE), _NARROWEST_TILE - 1, -1) if not inputs % width), 0)


def speeds_of(matrices: torch.Tensor, lengths: torch.Tensor, batches: int) -> torch.Tensor:
    """`matrices` are the drifts of that many batches, and `lengths` are the norms of their weights."""
    shares = torch.linalg.vector_norm(matrices, dim=(1, 2)) / (lengths * (batches * _LARGE_STEP)).clamp(min=1e-30)
    return shares.nan_to_num(1.0).clamp(_LEAST_SPEED, 1.0)


def whiten_in_part(matrices: torch.Tensor, shares: torch.Tensor) -> None:
    plain = matrices.clone()
    whiten(matrices)
    torch.lerp(plain, matrices, shares[:, None, None], out=matrices)


def whiten(matrices: torch.Tensor) -> None:
    """In place, on (matrices, outputs, inputs). Each ends as long as it was."""
    if not (width := _tile_width(matrices.shape[2])):
        return
    lengths = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    tiled = matrices.unflatten(2, (-1, width)).transpose(1, 2)
    tiles = tiled.flatten(0, 1)
    # X f(XᵀX) equals f(XXᵀ) X, and the smaller of the two keeps the scratch space small for a matrix of few rows.
    is_wide = tiles.shape[1] < width
    gram = torch.bmm(tiles, tiles.mT) if is_wide else torch.bmm(tiles.mT, tiles)
    gram /= (gram.diagonal(dim1=1, dim2=2).sum(1) / width).clamp(min=1e-30)[:, None, None]
    shifts, weights = _poles(gram.shape[1], matrices.device, matrices.dtype)
    evening = (_inverses(gram + shifts) * weights).sum(0)
    tiled.copy_((torch.bmm(evening, tiles) if is_wide else torch.bmm(tiles, evening)).view(tiled.shape))
    matrices *= lengths / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-30)


def _inverses(positive: torch.Tensor) -> torch.Tensor:
    """On a GPU, torch's batched inverses go through MAGMA, which waits for the device. These two calls do not."""
    lower = torch.linalg.cholesky_ex(positive).L
    if not is_accelerator(positive.device):
        return torch.cholesky_inverse(lower)
    identity = _identity(lower.shape[-1], lower.device, lower.dtype)
    inverse = torch.linalg.solve_triangular(lower, identity, upper=False)
    return inverse.mT @ inverse


@functools.cache
def _identity(width: int, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    return torch.eye(width, dtype=dtype).to(device, non_blocking=True)


@functools.cache
def _poles(width: int, device: torch.device, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    poles = torch.tensor(_POLES, dtype=dtype).view(-1, 1, 1, 1)
    shifts, weights = (part.to(device, non_blocking=True) for part in (poles * torch.eye(width), poles.sqrt()))
    return shifts, weights
