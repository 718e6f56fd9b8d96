"""Moving values between a device and the host, and keeping our tensor work apart from the caller's modes."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch

from mpifgm.compression.base import HOST, Backend


def is_accelerator(device: torch.device) -> bool:
    return device.type != "cpu"


def to_host(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy()


def spread(values: torch.Tensor, count: int) -> torch.Tensor:
    """About that many of the values. An odd stride keeps them out of step with most rows."""
    return values.reshape(-1)[:: max(1, values.numel() // count) | 1]


def sample(tensor: torch.Tensor) -> np.ndarray:
    return to_host(spread(tensor, 4096).double()).copy()


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Does not wait for the device."""
    tensor = torch.from_numpy(np.require(array, requirements="W"))
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


class OnTheirWay:
    """Copies to the host, queued behind the device's work. Only `arrays` waits, and for nothing queued later."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._copies = [tensor.detach().to("cpu", non_blocking=True) for tensor in tensors]
        self._events = []
        for device in {tensor.device for tensor in tensors if tensor.device.type != "cpu"}:
            self._events.append(event := torch.Event(device))
            event.record(torch.cuda.current_stream(device)) if device.type == "cuda" else event.record()

    def have_arrived(self) -> bool:
        return all(event.query() for event in self._events)

    def arrays(self) -> list[np.ndarray]:
        for event in self._events:
            event.synchronize()
        return [copy.numpy() for copy in self._copies]


class Workplace:
    """The streams that the caller trains on. Work inside joins them from any thread, with autograd and autocast off."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._devices = set(devices)
        self.follow_caller()

    def follow_caller(self) -> None:
        self._streams = [torch.cuda.current_stream(device) for device in self._devices if device.type == "cuda"]

    def claim_thread(self) -> None:
        """A new thread starts on GPU 0, where its first call would make a context of half a gigabyte."""
        for device in self._devices:
            if device.type == "cuda":
                torch.cuda.set_device(device)

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with contextlib.ExitStack() as modes:
            modes.enter_context(torch.inference_mode(False))
            modes.enter_context(torch.no_grad())
            for kind in {device.type for device in self._devices} | {"cpu"}:
                if torch.is_autocast_enabled(kind):
                    modes.enter_context(torch.autocast(kind, enabled=False))
            for stream in self._streams:
                modes.enter_context(torch.cuda.stream(stream))
            yield


def largest(magnitudes: torch.Tensor, count: int) -> torch.Tensor:
    """The places of the largest in each row."""
    if is_accelerator(magnitudes.device):
        return magnitudes.topk(count, sorted=False).indices
    return torch.from_numpy(HOST.largest(magnitudes.numpy(), count))


@functools.cache
def backend(device: torch.device) -> Backend:
    return Backend(torch, to_host, lambda array: to_device(array, device), largest)
