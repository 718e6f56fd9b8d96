"""How an ELM learns a batch: by adding to its sums, or by the thesis's recursive least squares."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from mpifgm.learning.base import SiteModel
from mpifgm.learning.config import Span
from mpifgm.learning.elm.exact import SumReplica
from mpifgm.learning.elm.model import ELM
from mpifgm.learning.learners import Learner
from mpifgm.learning.score import Score
from mpifgm.learning.scoring import one_hot_score
from mpifgm.tensors.devices import to_host


class ElmLearner(Learner):
    module: ELM

    def _replica(self) -> SiteModel:
        return SumReplica(self.module) if self.config.sums_exactly else super()._replica()

    @torch.no_grad()
    def _learn(self, x: torch.Tensor, y: torch.Tensor, number: int, span: Span, seed: Sequence[int]) -> Score:
        elm = self.module
        hidden = elm.hidden(x).to(elm.beta.dtype)
        output = hidden @ elm.beta
        if isinstance(self.replica, SumReplica):
            self.replica.add(hidden, y)
        else:
            error = functional.one_hot(y, output.shape[1]) - output
            elm.K.addmm_(hidden.T, hidden)
            elm.beta.add_(torch.linalg.solve(elm.K, hidden.T @ error))
        return one_hot_score(to_host(output), to_host(y))
