"""How a site of the command line scores the shared model, and the model that it would have trained alone."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from mpifgm.compression.segments import Rule
from mpifgm.data.stream import Concepts, ShardStream, held_out_batches
from mpifgm.learning.learners import Learner
from mpifgm.learning.score import Score
from mpifgm.learning.scoring import Calibrated, Calibration, Tally, evaluate, fit_calibration
from mpifgm.learning.storage import CALIBRATION
from mpifgm.runtime import messages as m
from mpifgm.runtime.site.node import SiteNode

_VALIDATIONS = 50  # The model that is trained alone is validated as often as the shared one.
_MOST_CALIBRATED = 10_000  # rows
_KEPT = 5  # Local tensors are kept from this many validations, as rank 0 may not yet have heard from every site.


class Assessor:
    def __init__(
        self, node: SiteNode, learner: Learner, held_out: Concepts | None, validation: Concepts | None
    ) -> None:
        self._node, self._learner, self._held_out, self._validation = node, learner, held_out, validation
        self.alone: tuple[Callable[[], Learner], Concepts] | None = None  # These are a new learner, and its examples.
        self.validates = validation is not None
        self.calibrates_on: Concepts | None = None
        self.epsilon: Callable[[], float | None] = lambda: None
        self._local = [index for index, segment in enumerate(learner.replica.layout) if segment.rule == Rule.LOCAL]
        self._kept: dict[int, dict[int, torch.Tensor]] = {}

    def answer(self, request: m.Assess) -> Score | None:
        if not request.validation:
            return self._assess(request.batches)
        if self._local:  # If the run ends with an earlier model, that needs the local tensors of its own time.
            wanted = {request.best, *sorted(self._kept)[1 - _KEPT :]}
            self._kept = {batches: kept for batches, kept in self._kept.items() if batches in wanted}
            self._kept[request.batches] = {index: self._learner.replica.tensors[index].clone() for index in self._local}
        return self.validate()

    def validate(self) -> Score | None:
        if not self._validation:
            return None
        return self._learner.score_shared(held_out_batches(self._validation, 0), self._learner.trained_loss)

    def go_back_to(self, batches: int) -> None:
        for index, values in self._kept.get(batches, {}).items():
            self._learner.replica.tensors.write(index, values)

    def _assess(self, batches: int) -> Score | None:
        if not self._held_out:
            return None
        score = self._learner.score_shared(held_out_batches(self._held_out, batches), self._learner.loss)
        self._log(batches, {"accuracy": score.accuracy, "loss": score.mean_loss})
        return score

    def score_the_end(self, batches: int) -> m.Scored:
        """The model holds the final weights by now."""
        score, tally, results = Score(), None, dict[str, float]()
        if self._held_out:
            tally, held_out = Tally(self._held_out.schema, stays_here=False), self._held_out
            examples = held_out_batches(held_out, max(0, batches - 1))
            score = evaluate(self._learner.module, self._learner.loss, examples, tally)
            results = self._results(self._learner, self._held_out, batches)
        if self._held_out and self.alone:
            alone = self._results(self._trained_alone(*self.alone), self._held_out, batches)
            results |= {f"alone.{name}": value for name, value in alone.items()}
        epsilon = self.epsilon()
        self._log(batches, results | ({} if epsilon is None else {"epsilon": epsilon}))
        return m.Scored(score if tally else None, tally.packed() if tally else (), results, epsilon)

    def notes_for_the_file(self, weights: Mapping[str, torch.Tensor] | None = None) -> dict[str, str]:
        """`weights` are the final ones, if the model does not hold them yet."""
        if weights and self.calibrates_on:
            self._learner.module.load_state_dict(weights, strict=False)
        calibration = self._calibrated(self._learner)
        return {CALIBRATION: calibration.model_dump_json()} if calibration else {}

    def state_dict(self) -> dict[str, Any]:
        return {"kept": self._kept}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._kept = state["kept"]

    def _calibrated(self, learner: Learner) -> Calibration | None:
        if not self.calibrates_on:
            return None
        examples = self.calibrates_on.source
        rows = np.random.default_rng(0).permutation(len(examples))[:_MOST_CALIBRATED]
        batches = map(examples.take, np.array_split(rows, -(-len(rows) // self._node.config.data.batch_size)))
        return fit_calibration(learner.module, learner.trained_loss, batches)

    def _results(self, learner: Learner, held_out: Concepts, batches: int) -> dict[str, float]:
        """These are of the model as the site will use it, and come from finer counts than those that it sends."""
        calibration, tally = self._calibrated(learner), Tally(held_out.schema, stays_here=True)
        module = Calibrated(learner.module, calibration) if calibration else learner.module
        score = evaluate(module, learner.loss, held_out_batches(held_out, max(0, batches - 1)), tally)
        results = {"rows": score.examples, "accuracy": score.accuracy, "loss": score.mean_loss, **tally.metrics()}
        return {name: float(value) for name, value in results.items() if not math.isnan(value)}

    def _trained_alone(self, new_learner: Callable[[], Learner], examples: Concepts) -> Learner:
        """It has the same start, as many batches as this site trained, and the same choice of the best model."""
        node, learner, config = self._node, new_learner(), self._node.config
        stream, total = ShardStream(examples, node.rank, 1.0), node.batches * node.ranks
        best: tuple[float, dict[str, Any] | None] = math.inf, None
        for number in range(total):
            learner.train(*stream.batch(number), number, (0, total), (config.seed, node.rank))
            node.batches_alone += 1
            if self._validation and (total - 1 - number) % max(1, total // _VALIDATIONS) == 0:
                loss = evaluate(learner.module, learner.trained_loss, held_out_batches(self._validation, 0)).mean_loss
                best = (loss, copy.deepcopy(learner.module.state_dict())) if loss < best[0] else best
        if best[1]:
            learner.module.load_state_dict(best[1])
        return learner

    def _log(self, batches: int, results: dict[str, float]) -> None:
        node = self._node
        for name, value in results.items() if node.log else ():
            node.log.add("by_site", node.seconds, batches, node.rank, name.encode(), value)  # type: ignore[union-attr]
