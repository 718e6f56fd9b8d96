"""What a site has spent of its privacy, over all starts of a run.

A batch is written down before it is trained. So a batch that a kill makes the site train again is counted twice, as
it must be: both of its updates may have been sent.
"""

import bisect
import contextlib
import hashlib
import importlib.util
import os
import warnings
from pathlib import Path

from pydantic import BaseModel, ValidationError

from mpifgm.config import PrivacyConfig
from mpifgm.errors import Refusal
from mpifgm.records.files import write_whole

_ACCOUNTANT = "prv"


class Record(BaseModel):
    """`history` is in the form that Opacus's accountants take: noise multiplier, sample rate and steps."""

    format: int = 1
    accountant: str = _ACCOUNTANT
    epsilon: float
    delta: float
    clip: float
    history: list[tuple[float, float, int]] = []


def marker_of(run: str, site: int) -> Path:
    folder = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "mpifgm", "private-runs")
    return folder / f"{hashlib.sha256(run.encode()).hexdigest()[:16]}-{site}"


def tightest(own: PrivacyConfig, other: PrivacyConfig) -> PrivacyConfig:
    """The clipping bound does not change the guarantee, so a site's own stands."""
    if not (own.epsilon and other.epsilon):
        return own if own.epsilon else other
    return PrivacyConfig(epsilon=min(own.epsilon, other.epsilon), delta=min(own.delta, other.delta), clip=own.clip)


class Ledger:
    """`limits` are those asked for, or tighter ones that an earlier start had.

    `marker` is a file outside the site's folder, by which a ledger that has been left behind is missed.
    """

    def __init__(self, path: Path, asked: PrivacyConfig, marker: Path | None = None) -> None:
        self._path, self._history, self.limits = path, list[tuple[float, float, int]](), asked
        self._steps_left, self._marker = 0, marker
        if marker and marker.exists() and not path.exists():
            raise self._left_behind()
        if path.exists():
            try:
                record = Record.model_validate_json(path.read_bytes())
            except ValidationError as error:
                raise Refusal(f"{path} is damaged, so what this site has spent is not known. Restore it.") from error
            earlier = PrivacyConfig(epsilon=record.epsilon, delta=record.delta, clip=record.clip)
            self._history, self.limits = record.history, tightest(asked, earlier)
        if self.limits.epsilon and not importlib.util.find_spec("opacus"):
            raise Refusal('privacy.epsilon needs Opacus. In a clone of mpifgm, run: pip install ".[privacy]"')

    @property
    def noise_multiplier(self) -> float:
        return self._history[-1][0]

    def check_covers(self, batches: int) -> None:
        """`batches` are those that the run has counted for this site."""
        if sum(steps for *_, steps in self._history) < batches:
            raise self._left_behind()

    def _left_behind(self) -> Refusal:
        return Refusal(
            f"This site has trained batches that {self._path} does not record, so its privacy budget would be spent "
            f"twice. Return with the earlier --out, or copy {self._path.name} from there."
        )

    def plan(self, sample_rate: float, steps: int) -> None:
        """The first start sets the noise, so that its `steps` use the whole budget. A later one keeps that noise."""
        from opacus.accountants.utils import get_noise_multiplier

        limit, steps = self.limits.epsilon or 0.0, max(1, steps)
        if not self._history:
            target = {"target_epsilon": limit, "target_delta": self.limits.delta}
            try:
                with warnings.catch_warnings(action="ignore"):
                    noise = get_noise_multiplier(**target, sample_rate=sample_rate, steps=steps, accountant=_ACCOUNTANT)
            except ValueError as error:
                fault = f"No noise keeps {steps:,} batches within privacy.epsilon = {limit:g}"
                raise Refusal(f"{fault}. Raise it.") from error
            self._history, self._steps_left = [(noise, sample_rate, 0)], steps
            return
        if self._history[-1][1] != sample_rate:
            self._history.append((self.noise_multiplier, sample_rate, 0))
        fits = self.epsilon(steps) <= limit
        self._steps_left = steps if fits else bisect.bisect_right(range(1, steps), limit, key=self.epsilon)

    def spend(self) -> bool:
        """Writes one more batch down. False if the budget has no room for it."""
        if not self._steps_left:
            return False
        noise, sample_rate, steps = self._history[-1]
        self._history[-1], self._steps_left = (noise, sample_rate, steps + 1), self._steps_left - 1
        write_whole(self._path, Record(**self.limits.model_dump(), history=self._history).model_dump_json(indent=2))
        if marker := self._marker:
            self._marker = None
            with contextlib.suppress(OSError):  # A cluster's compute nodes often cannot write to the home folder.
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()
        return True

    def epsilon(self, more_steps: int = 0) -> float:
        from opacus.accountants import create_accountant

        if not self._history:
            return 0.0
        *earlier, (noise, sample_rate, steps) = self._history
        accountant = create_accountant(_ACCOUNTANT)
        accountant.history = [entry for entry in (*earlier, (noise, sample_rate, steps + more_steps)) if entry[2]]
        with warnings.catch_warnings(action="ignore"):
            return float(accountant.get_epsilon(self.limits.delta)) if accountant.history else 0.0
