"""The default algorithm for like sites on a fast link, in one process. A real run must give the same model.

It takes from the package only what needs no other site: the whitening of one matrix, the rounding of chosen values,
what a number of bits buys, and where a drift is sampled.
"""

import itertools
import math

import numpy as np
import torch

from mpifgm.compression.sparse import bits_for, density_for, log_quantised, most_bits, signed
from mpifgm.sync.heterogeneity import places_in
from mpifgm.sync.whitening import whiten
from mpifgm.tensors.module import Tensors

LENGTH, FADING, LASTING, GAIN = 2, 0.95, 0.2, 0.08


def across_sites(one, other):
    pairs = itertools.permutations(range(len(one)), 2)
    return np.mean([one[i] @ other[j] / np.linalg.norm(one[i]) / np.linalg.norm(other[j]) for i, j in pairs])


def largest(residual, share, rounded):
    flat, sent = residual.flatten().numpy(), np.zeros(residual.numel(), np.float32)
    places = np.argsort(-np.abs(flat), kind="stable")[: math.ceil(share * len(flat))]
    sent[places] = rounded(flat[places])
    return torch.from_numpy(sent).view(residual.shape)


@torch.no_grad()
def train(sites, batches, bit_rates):
    """Each site is a model, its Adam and a function that trains batch n. `bit_rates` has one for each round.

    The batches are odd, so that the last round is the flush.
    """
    k, weights = len(sites), [list(model.parameters()) for model, _, _ in sites]
    anchor = [tensor.clone() for tensor in weights[0]]
    residuals = [[torch.zeros_like(tensor) for tensor in anchor] for _ in sites]
    places, sizes = places_in(Tensors(sites[0][0]).layout), np.array([tensor.numel() for tensor in anchor])
    hidden = [index for index, tensor in enumerate(anchor) if tensor.ndim == 2][:-1]
    signs_at, last_signs, agreement, lasting, inertia, speed = {}, 0, None, 0.0, 0.6, 1.0
    for first, bit_rate in zip(range(0, batches, LENGTH), bit_rates, strict=False):
        end, is_last = min(first + LENGTH, batches), first + LENGTH > batches
        with torch.enable_grad():
            for (_, _, step), number in itertools.product(sites, range(first, end)):
                step(number)

        # Each site whitens its drift, adds it to its fading residual, and sends the values that will be largest.
        bits = min(bit_rate, bits_for(0.25) / LENGTH) * (end - first) + most_bits() * is_last
        density = density_for(bits, has_exponents=is_last)
        shares = np.minimum(min(1, max(0.5, 2 * density)), density * sizes.sum() / (sizes**0.75).sum() / sizes**0.25)
        fading = FADING ** ((end - first) * speed * (1 - np.clip(lasting / LASTING, 0, 1)))
        messages, samples, speed = [], [], 1.0
        for own, unsent in zip(weights, residuals, strict=True):
            drifts = [now - shared - rest for now, shared, rest in zip(own, anchor, unsent, strict=True)]
            samples.append(torch.cat([drift.flatten() for drift in drifts]).numpy()[places])
            for index in hidden:
                pace = float(drifts[index].norm() / (anchor[index] + unsent[index]).norm()) / (end - first)
                own_speed = np.clip(pace / 0.003, 0.25, 1)
                speed -= (1 - own_speed) * sizes[index] / sizes.sum() / k
                whiten((whitened := drifts[index].clone())[None])
                drifts[index] = drifts[index].lerp(whitened, min(own_speed, 0.5 if first < 24 else 1))
            messages.append([])
            for drift, residual, share in zip(drifts, unsent, shares, strict=True):
                again = (
                    np.clip(inertia, 0, 0.8)
                    * (1 - math.sqrt(math.ceil(share * drift.numel()) / drift.numel()))
                    * (not is_last)
                )
                ahead = residual.mul_(fading).add_(drift) + drift * again / (1 - again)
                messages[-1].append(largest(ahead, share, log_quantised if is_last else signed))
                residual -= messages[-1][-1]

        # The coordinator reads from a sample how far the sites agree, and whether their direction lasts.
        signs = np.array([np.sign(own) * (np.abs(own) > np.abs(own).mean()) for own in samples])
        signs = signs[:, np.linspace(0, len(places) - 1, min(512, len(places)), dtype=int)]
        if first:
            kept = [
                now @ then / np.linalg.norm(now) / np.linalg.norm(then)
                for now, then in zip(signs, last_signs, strict=True)
            ]
            inertia = (inertia + np.mean(kept)) / 2
        news, last_signs = across_sites(signs - last_signs, signs - last_signs), signs
        agreement = news if agreement is None else (agreement + news) / 2
        if end % 8 == LENGTH:
            signs_at[end] = signs
            lasting = (lasting + across_sites(signs_at[end - 24], signs)) / 2 if end > 24 else 0.0

        # The step is the stretched mean, and each site trains on from the shared model plus its residual.
        stretch = math.sqrt(k / (1 + (k - 1) * max(0, agreement)))
        gain = 1 if is_last else min(2, 1 + GAIN / math.sqrt(density))
        for index, shared in enumerate(anchor):
            shared += sum(message[index] for message in messages) * stretch * gain / k
            for own, unsent in zip(weights, residuals, strict=True):
                own[index].copy_(shared + unsent[index])
    return anchor
