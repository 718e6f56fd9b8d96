"""What `mpifgm launch` has been asked to run."""

import importlib.util
import socket
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mpifgm import config as configs
from mpifgm.errors import Refusal
from mpifgm.settings import flatten

_DEFAULTS = {"checkpoint.every": 0, "save": "trained"}
_THE_SCRIPTS_OWN = ("stop.", "checkpoint.", "data.", "model.", "optimizer.", "privacy.", "evaluation.")


@dataclass(frozen=True)
class Program:
    words: Sequence[str]  # These are the script or the module, and its arguments.
    is_module: bool
    settings: Sequence[str]
    ranks_per_site: int | str  # It may be "gpu", until a host has counted those.

    def check(self) -> None:
        self.check_the_name()
        check_config(configs.for_a_script(self.table()))

    def check_the_name(self) -> None:
        name = self.words[0]
        if self.is_module and not (Path(name.partition(".")[0]).exists() or _is_importable(name)):
            raise Refusal(f"There is no module named {name!r}. Install it, or start this in its folder.")
        if not self.is_module and not Path(name).is_file():
            raise Refusal(f"{name} is no file. Name the script, after mpifgm's own options.")

    def for_this_host(self, sites: int) -> "Program":
        if isinstance(self.ranks_per_site, int):
            return self
        from mpifgm.runtime import gpus

        if not (count := gpus.count()):
            raise Refusal(f"--nproc-per-node gpu finds no GPU on {socket.gethostname()}. Run nvidia-smi there.")
        return replace(self, ranks_per_site=max(1, count // sites))

    def overrides(self) -> dict[str, object]:
        chosen = dict(map(configs.parse_override, self.settings))
        if key := next((key for key in chosen if key.startswith(_THE_SCRIPTS_OWN)), None):
            raise Refusal(f"A launched script has its own data, model, checkpoints and end. Remove {key}.")
        if "ranks_per_site" in chosen:
            raise Refusal("Under mpifgm launch, --nproc-per-node gives a site's ranks. Remove ranks_per_site.")
        return _DEFAULTS | chosen

    def table(self) -> configs.Table:
        return configs.overridden({}, self.overrides())

    def command(self, out: Path, *options: str) -> list[str]:
        """The arguments of `mpifgm` that run it again, in one of its own processes."""
        words = ["launch", "--out", str(out), "--nproc-per-node", str(self.ranks_per_site), *options]
        words += [f"--set={setting}" for setting in self.settings]
        return [*words, *["-m"] * self.is_module, *self.words]


def check_config(config: configs.RunConfig) -> None:
    """The sites are one job, in which each waits for every other."""
    if not config.definition.can_be_paced:
        raise Refusal(f"mpifgm launch runs fgm, gm or dms. For {config.protocol.name}, call mpifgm.join in the script.")
    keys = dict(flatten(config.table()))
    needed: dict[str, object] = {"fault_tolerance": False, "sync.quorum": 1}
    needed |= {"checkpoint.every": 0, "stop.batches": None, "stop.seconds": None, "sync.budget": None}
    needed |= {"network.delay": 0, "timing": "lockstep" if config.timing == "lockstep" else "free"}
    for key, value in needed.items():
        if keys.get(key, value) != value:
            raise Refusal(f"mpifgm launch cannot keep to {key} = {keys[key]!r}. Remove it, or call mpifgm.join.")


def _is_importable(module: str) -> bool:
    top = module.partition(".")[0]
    return Path(f"{top}.py").exists() or bool(top and importlib.util.find_spec(top))
