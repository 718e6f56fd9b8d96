"""Counts from which a model's metrics follow. They add up over sites, and hold no example."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from mpifgm.compression.dense import Deflated, deflated
from mpifgm.compression.update import add_to
from mpifgm.data.base import Schema

_MOST_RANKED = 100  # classes, for the AUC
_CELLS = {True: 1 << 16, False: 1 << 11}  # of each side's histograms: for rank 0 itself, and for sending
_LOGIT_RANGE = 4.0  # of its inverse hyperbolic sine, so that the bins are finest where the classes meet


class Tally:
    def __init__(self, schema: Schema, stays_here: bool) -> None:
        self._schema, classes = schema, len(schema.classes)
        ranked = 0 if not 1 < classes <= _MOST_RANKED else 1 if classes == 2 else classes
        self._by_class = np.zeros((2, classes))  # examples, and hits
        self._ranks = np.zeros((2, ranked, max(64, _CELLS[stays_here] // max(2, ranked))))  # others, and its own
        self._errors = np.zeros(
            5
        )  # the count; the sums of squared and absolute errors, of labels, and of their squares

    def add(self, output: object, y: torch.Tensor) -> None:
        if not isinstance(output, torch.Tensor):
            return
        scores, truth = output.double().cpu(), y.cpu().numpy()
        if y.is_floating_point() and scores.numel() == y.numel():
            errors, truth = scores.numpy().ravel() - truth.ravel(), truth.ravel().astype(np.float64)
            self._errors += len(truth), errors @ errors, np.abs(errors).sum(), truth.sum(), truth @ truth
        elif scores.shape == (len(y), classes := len(self._schema.classes)) and y.ndim == 1 and truth.max() < classes:
            hit = scores.argmax(1).numpy() == truth
            self._by_class += np.bincount(truth, minlength=classes), np.bincount(truth, hit, classes)
            _, ranked, bins = self._ranks.shape
            logits = scores.softmax(1)[:, classes - ranked :].logit().nan_to_num().asinh().numpy()
            cells = ((logits / _LOGIT_RANGE + 1) / 2 * bins).clip(0, bins - 1).astype(np.int64)
            is_own = truth[:, None] == np.arange(classes - ranked, classes)
            np.add.at(self._ranks, (is_own.astype(np.int64), np.arange(ranked), cells), 1)

    def packed(self) -> tuple[Deflated, ...]:
        return tuple(deflated(counts) for counts in (self._by_class, self._ranks, self._errors))

    def absorb(self, part: Sequence[Deflated]) -> None:
        for counts, own in zip((self._by_class, self._ranks, self._errors), part, strict=bool(part)):
            add_to(counts, own)

    def metrics(self) -> dict[str, float]:
        """A class's recall is named by its number."""
        count, squares, absolutes, labels, label_squares = self._errors
        if count:
            scale, spread = self._schema.target_scale, label_squares - labels**2 / count
            fit = 1 - squares / spread if spread > 0 else math.nan
            return {"rmse": scale * math.sqrt(squares / count), "mae": scale * absolutes / count, "r2": fit}
        examples, hits = self._by_class
        if not examples.any():
            return {}
        recalls = {f"recall.{index}": hits[index] / examples[index] for index in np.flatnonzero(examples)}
        found = {"baseline": examples.max() / examples.sum(), "balanced_accuracy": np.mean([*recalls.values()])}
        return found | self._auc() | recalls

    def _auc(self) -> dict[str, float]:
        """The mean over the classes, each against the rest."""
        from sklearn.metrics import auc

        passed = np.pad(self._ranks[..., ::-1].cumsum(2), [(0, 0), (0, 0), (1, 0)])  # as the threshold falls
        curves = [pair / pair[:, -1:] for pair in passed.transpose(1, 0, 2) if pair[:, -1].all()]
        areas = [auc(*curve) for curve in curves]
        return {"auc": float(np.mean(areas))} if areas else {}


def doubts(metrics: dict[str, float], accuracy: float, schema: Schema) -> str | None:
    """Why the model should not be trusted, if its scores show it."""
    if metrics.get("r2", 1) <= 0:
        return f"the model is no better than always predicting the mean (r2 = {metrics['r2']:.2f}); check the columns"
    never = [name for index, name in enumerate(schema.classes) if metrics.get(f"recall.{index}") == 0]
    if "baseline" not in metrics or accuracy > metrics["baseline"] or math.isnan(accuracy):
        return None
    text = f"the model's accuracy, {accuracy:.1%}, does not beat the baseline of always guessing the commonest class"
    remedy = f'it never finds {never[0]!r}; try data.class_weights = "balanced"' if never else "see metrics.recall"
    return f"{text}, {metrics['baseline']:.1%}; {remedy}"
