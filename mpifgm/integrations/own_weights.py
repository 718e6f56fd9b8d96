"""What a framework's checkpoint lacks: each site's training since the last round.

The checkpoint holds one set of weights, and all sites resume from those. So each site keeps its own beside the run's
logs whenever the framework saves, and takes them up again if it resumes at that step.
"""

from pathlib import Path

from safetensors.torch import load_file

from mpifgm.api.boundary import Boundary
from mpifgm.learning.storage import write_model
from mpifgm.records.files import replacing

_KEPT = 2
_NEAR = 1.0  # Weights that are further from the checkpoint's than this share of their length are of another run.


class OwnWeights:
    def __init__(self, boundary: Boundary, site: int) -> None:
        self._boundary, self._folder = boundary, boundary.out / "checkpoints" / f"site-{site}"

    def keep(self, step: int) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with replacing(self._file(step)) as draft:
            write_model(self._boundary.own_weights(), draft)
        earlier = sorted(int(file.stem) for file in self._folder.glob("*.safetensors") if int(file.stem) <= step)
        self._remove_all_but(earlier[-_KEPT:])

    def take_up(self, step: int) -> None:
        if not self._file(step).exists():
            return self._remove_all_but([])
        own, loaded = load_file(self._file(step)), self._boundary.own_weights()
        if {name: values.shape for name, values in own.items()} != {name: v.shape for name, v in loaded.items()}:
            return None
        gap2 = sum(float((own[name].float() - values.cpu()).square().sum()) for name, values in loaded.items())
        if gap2 < _NEAR**2 * sum(float(values.float().square().sum()) for values in own.values()):
            self._boundary.take_as_drift(own)
        return None

    def _file(self, step: int) -> Path:
        return self._folder / f"{step}.safetensors"

    def _remove_all_but(self, steps: list[int]) -> None:
        for file in set(self._folder.glob("*.safetensors")) - set(map(self._file, steps)):
            file.unlink()
