"""Randomness that nobody else can know."""

import os
import secrets

import torch

_TWISTER_WORDS = slice(24, 24 + 624 * 8)  # A CPU generator's state has its Mersenne twister in these bytes.


def secret_generator(device: torch.device | str = "cpu") -> torch.Generator:
    """Its state comes from the operating system, as the run's seed is known to the coordinator."""
    generator = torch.Generator(device).manual_seed(secrets.randbits(63))
    if generator.device.type == "cpu":  # There a seed has only 32 bits, few enough to try them all.
        state = generator.get_state()
        state[_TWISTER_WORDS] = torch.frombuffer(bytearray(os.urandom(624 * 8)), dtype=torch.uint8)
        generator.set_state(state)
    return generator
