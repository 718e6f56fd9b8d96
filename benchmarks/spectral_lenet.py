"""The built-in LeNet with its second convolution done in the frequency domain: the same weights, outputs and
gradients, in 50 to 85% of the time on a CPU. The full-length runs of `thesis.py` use it.

A convolution is one product per frequency. The transforms are small matrices, which beats an FFT at this size.
"""

import math

import torch
from torch.nn import functional

from mpifgm.learning.networks import LeNet

SIDE = 14  # of the maps that the second convolution sees in a 28 x 28 image
PERIOD = SIDE + 2  # wrapped around, one margin of 2 pads both edges
HALF = PERIOD // 2 + 1  # a real signal's other frequencies are conjugates of these
FREQUENCIES = HALF * PERIOD


def waves(frequencies: int, positions: torch.Tensor) -> torch.Tensor:
    return torch.exp(-2j * math.pi / PERIOD * torch.outer(torch.arange(frequencies), positions).double())


def as_real(matrix: torch.Tensor) -> torch.Tensor:
    """Each row becomes its real part followed by its imaginary part."""
    return torch.stack([matrix.real, matrix.imag], 1).flatten(0, 1).float()


_across, _taps = waves(PERIOD, torch.arange(SIDE)), 2 - torch.arange(5)
_with_conjugates = torch.tensor([1.0] + [2.0] * (HALF - 2) + [1.0]).repeat_interleave(2)
DOWN = as_real(waves(HALF, torch.arange(SIDE)))
ACROSS = as_real(torch.cat([_across, 1j * _across], 1)).expand(HALF, -1, -1)
DOWN_INVERSE, ACROSS_INVERSE = DOWN.T * _with_conjugates / PERIOD, ACROSS.mT / PERIOD
KERNEL = as_real(torch.kron(waves(HALF, _taps), waves(PERIOD, _taps)))


def convolve(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`conv2d(x, weight, padding=2)`, laid out as (row, column, example, channel)."""
    examples, (outputs, inputs) = len(x), weight.shape[:2]
    spectrum = DOWN @ x.permute(2, 3, 0, 1).reshape(SIDE, -1)
    spectrum = ACROSS.bmm(spectrum.view(HALF, 2 * SIDE, -1)).view(FREQUENCIES, 2 * examples, inputs)
    real, imaginary = spectrum.chunk(2, 1)
    kernel = (KERNEL @ weight.permute(2, 3, 1, 0).reshape(25, -1)).view(FREQUENCIES, 2, inputs, outputs).unbind(1)
    product = spectrum.bmm(kernel[0]).baddbmm_(torch.cat([-imaginary, real], 1), kernel[1])
    product = ACROSS_INVERSE.bmm(product.view(HALF, 2 * PERIOD, -1))
    return (DOWN_INVERSE @ product.view(2 * HALF, -1)).view(SIDE, SIDE, examples, outputs)


class SpectralLeNet(LeNet):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        examples = len(x)
        x = functional.max_pool2d(self.conv1(x.to(memory_format=torch.channels_last)), 2).relu()
        x = convolve(x, self.conv2.weight).view(1, SIDE, SIDE, -1).permute(0, 3, 1, 2)
        x = functional.max_pool2d(x, 2).permute(0, 2, 3, 1).reshape(-1, examples, self.conv2.out_channels)
        x = (x + self.conv2.bias).relu().permute(1, 2, 0)
        return self.fc2(functional.dropout(self.fc1(x.flatten(1)).relu(), 0.5, self.training))


def lenet() -> SpectralLeNet:
    return SpectralLeNet()
