"""Loss and accuracy of a model's outputs, the counts from which its other metrics follow, and its calibration.

Those counts add up over sites, and hold no example. Calibrating fits the shared model's probabilities to one site,
whose classes may be far more or less common than elsewhere.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from pydantic import BaseModel
from torch import nn
from torch.nn import functional

from mpifgm.compression.dense import Deflated, deflated
from mpifgm.compression.update import add_to
from mpifgm.data.base import Batch, Schema, class_indices
from mpifgm.data.config import DataConfig
from mpifgm.errors import Refusal
from mpifgm.learning.config import ModelConfig
from mpifgm.learning.score import Score
from mpifgm.settings import load_function
from mpifgm.tensors.devices import OnTheirWay

_MOST_RANKED = 100  # classes, for the AUC
_CELLS = {True: 1 << 16, False: 1 << 11}  # of each side's histograms: for rank 0 itself, and for sending
_LOGIT_RANGE = 4.0  # of its inverse hyperbolic sine, so that the bins are finest where the classes meet
Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
# The prior that the model is right as it stands weighs as much as a few rows do.
_OFFSET_PRIOR, _SCALE_PRIOR = 0.5, 10.0


class Tally:
    def __init__(self, schema: Schema, stays_here: bool) -> None:
        self._schema, classes = schema, len(schema.classes)
        ranked = 0 if not 1 < classes <= _MOST_RANKED else 1 if classes == 2 else classes
        self._by_class = np.zeros((2, classes))  # examples, and hits
        self._ranks = np.zeros((2, ranked, max(64, _CELLS[stays_here] // max(2, ranked))))  # others, and its own
        self._errors = np.zeros(5)  # the count; the sums of squared and absolute errors, labels and their squares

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


def standard_loss(output: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    if y.is_floating_point():
        return functional.mse_loss(output.float().reshape(y.shape), y)
    if y.ndim > 1 and _class_side(output, y) == -1:
        output, y = output.flatten(0, -2), y.flatten()
    return functional.cross_entropy(output.float(), y)


def one_hot_loss(output: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Squared error against one-hot labels. A class that the model lacks so far counts as an output of 0."""
    hit = output.gather(1, y.clamp(max=output.shape[1] - 1)[:, None])[:, 0] * (y < output.shape[1])
    return (output.square().sum(1) - 2 * hit + 1).mean()


def hinge_loss(output: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return (1 - (2 * functional.one_hot(y, output.shape[1]) - 1) * output).relu().sum(1).mean()


def loss_for(config: ModelConfig) -> Loss:
    if config.loss:
        return load_function(config.loss, "model.loss")
    return {"elm": one_hot_loss, "passive-aggressive": hinge_loss}.get(config.name, standard_loss)


def weighted_loss(config: DataConfig, schema: Schema, device: torch.device) -> Loss | None:
    """The training loss under `data.class_weights`. An average example weighs 1, where the counts are known."""
    if config.class_weights == "none":
        return None
    counts = np.array(schema.class_counts or [1] * len(schema.classes), np.float64)
    if not schema.classes or (config.class_weights == "balanced" and not schema.class_counts):
        raise Refusal('data.class_weights needs classes, and "balanced" a table or images. Give each class a weight.')
    weights = 1 / counts
    if isinstance(config.class_weights, dict):
        weights[:] = 1
        weights[class_indices(config.class_weights, schema, "data.class_weights")] = [*config.class_weights.values()]
    scaled = torch.tensor(weights * counts.sum() / (weights @ counts), dtype=torch.float32, device=device)
    return lambda output, y: functional.cross_entropy(output.float(), y, scaled, reduction="none").mean()


class Scoring:
    """A batch's score, on its way from the device."""

    def __init__(self, output: torch.Tensor, y: torch.Tensor, loss: torch.Tensor) -> None:
        classifies = not y.is_floating_point() and isinstance(output, torch.Tensor) and output.ndim == y.ndim + 1
        hits = [(output.argmax(_class_side(output, y)) == y).sum()] if classifies else []
        self._examples, self._classified = len(y), y.numel() * classifies
        self._sums = OnTheirWay([loss if loss.element_size() >= 4 else loss.float(), *hits])

    def result(self) -> Score:
        loss, *hits = (array.item() for array in self._sums.arrays())
        return Score(self._examples, loss * self._examples, self._classified, sum(hits))


def score(output: torch.Tensor, y: torch.Tensor, loss: torch.Tensor) -> Score:
    return Scoring(output, y, loss).result()


def _class_side(output: torch.Tensor, y: torch.Tensor) -> int:
    """Second, as torch has it; or last, as language models do."""
    return 1 if output.shape[2:] == y.shape[1:] else -1


def one_hot_score(output: np.ndarray, y: np.ndarray) -> Score:
    """`score` with `one_hot_loss`, in the few calls that an ELM's quick batches can afford."""
    loss = float(np.vdot(output, output)) - 2 * sum(output[np.arange(len(y)), y].tolist()) + len(y)
    return Score(len(y), loss, len(y), int(np.count_nonzero(output.argmax(1) == y)))


def fit_input(module: nn.Module, x: torch.Tensor) -> torch.Tensor:
    """Inputs go to the model's device, and floats to its precision."""
    like = next(module.parameters())
    return x.to(like.device, like.dtype if x.is_floating_point() and like.is_floating_point() else None, True)


@torch.no_grad()
def outputs(module: nn.Module, batches: Iterable[Batch]) -> Iterator[Batch]:
    """Each batch's, in evaluation mode, with its labels on the same device."""
    training = module.training
    module.eval()
    for x, y in batches:
        yield module(x := fit_input(module, x)), y.to(x.device)
    module.train(training)


@torch.no_grad()
def evaluate(module: nn.Module, loss: Loss, batches: Iterable[Batch], *tallies: Tally | None) -> Score:
    total = Score()
    for output, y in outputs(module, batches):
        total = total.plus(score(output, y, loss(output, y)))
        for tally in filter(None, tallies):
            tally.add(output, y)
    return total


class Calibration(BaseModel):
    """The logits are multiplied by `scale`, and each class's is then moved by its offset."""

    scale: float
    offsets: list[float]

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        return self.scale * logits + logits.new_tensor(self.offsets)


class Calibrated(nn.Module):
    def __init__(self, module: nn.Module, calibration: Calibration) -> None:
        super().__init__()
        self.module, self._calibration = module, calibration

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self._calibration(self.module(x))


def fit_calibration(module: nn.Module, loss: Loss, batches: Iterable[Batch]) -> Calibration:
    logits, y = map(torch.cat, zip(*((output.float(), y) for output, y in outputs(module, batches)), strict=True))
    log_scale, offsets = (logits.new_zeros(shape, requires_grad=True) for shape in ((), logits.shape[1:]))
    optimizer = torch.optim.LBFGS([log_scale, offsets], max_iter=50, line_search_fn="strong_wolfe")

    def closure() -> torch.Tensor:
        optimizer.zero_grad()
        prior = _OFFSET_PRIOR * offsets.square().sum() + _SCALE_PRIOR * log_scale.square()
        (total := loss(log_scale.exp() * logits + offsets, y) + prior / len(y)).backward()
        return total

    optimizer.step(closure)
    # The model has seen these rows, so they may make it less sure of itself, but never more.
    return Calibration(scale=min(1.0, log_scale.exp().item()), offsets=offsets.tolist())
