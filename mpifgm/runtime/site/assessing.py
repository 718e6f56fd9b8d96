"""How a site of the command line scores the shared model, and the model that it would have trained alone."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch

from mpifgm.compression.segments import Rule
from mpifgm.data.stream import Concepts, ShardStream, held_out_batches
from mpifgm.learning.learners import Learner
from mpifgm.learning.score import Score
from mpifgm.learning.scoring import evaluate
from mpifgm.learning.tally import Tally
from mpifgm.runtime import messages as m
from mpifgm.runtime.site.node import SiteNode

_VALIDATIONS = 50  # The model that is trained alone is validated as often as the shared one.
_KEPT = 5  # Local tensors are kept from this many validations, as rank 0 may not yet have heard from every site.


class Assessor:
    def __init__(
        self, node: SiteNode, learner: Learner, held_out: Concepts | None, validation: Concepts | None
    ) -> None:
        self._node, self._learner, self._held_out, self._validation = node, learner, held_out, validation
        self.alone: tuple[Callable[[], Learner], Concepts] | None = None  # These are a new learner, and its examples.
        self.epsilon: Callable[[], float | None] = lambda: None
        self._local = [index for index, segment in enumerate(learner.replica.layout) if segment.rule == Rule.LOCAL]
        self._kept: dict[int, dict[int, torch.Tensor]] = {}

    @property
    def validates(self) -> bool:
        return self._validation is not None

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
            score, tally, results = self._results(self._learner, self._held_out, batches)
        if self._held_out and self.alone:
            alone = self._results(self._trained_alone(*self.alone), self._held_out, batches)[2]
            results |= {f"alone.{name}": value for name, value in alone.items()}
        epsilon = self.epsilon()
        self._log(batches, results | ({} if epsilon is None else {"epsilon": epsilon}))
        return m.Scored(score if tally else None, tally.packed() if tally else (), results, epsilon)

    def state_dict(self) -> dict[str, Any]:
        return {"kept": self._kept}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._kept = state["kept"]

    def _results(self, learner: Learner, held_out: Concepts, batches: int) -> tuple[Score, Tally, dict[str, float]]:
        """The site's own metrics come from finer counts than those that it sends."""
        coarse, fine = Tally(held_out.schema, stays_here=False), Tally(held_out.schema, stays_here=True)
        score = evaluate(learner.module, learner.loss, held_out_batches(held_out, max(0, batches - 1)), coarse, fine)
        results = {"rows": score.examples, "accuracy": score.accuracy, "loss": score.mean_loss, **fine.metrics()}
        return score, coarse, {name: float(value) for name, value in results.items() if not math.isnan(value)}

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
