"""Hugging Face's Trainer as a site. Needs the `huggingface` extra."""

from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from mpifgm.api.site import DEEPSPEED, PathLike
from mpifgm.errors import Refusal
from mpifgm.integrations.base import FrameworkSite


class SiteCallback(TrainerCallback):
    """`out`, `config` and `tables` are as for `join`. `me` is what `init` returns, which this calls.

    Create it before the TrainingArguments, and list it before an EarlyStoppingCallback.
    """

    def __init__(self, out: PathLike | None = None, config: PathLike | None = None, **tables: Any) -> None:
        self._site = FrameworkSite(out, config, tables)
        self.me = self._site.me
        self._saves = "no"

    def on_init_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """The other sites become what the Trainer calls other processes, which neither write nor report."""
        if args.deepspeed:
            raise Refusal(DEEPSPEED)
        self._saves = self._saves if args.save_strategy == "no" else args.save_strategy
        if not self._site.writes and args.process_index != self.me.shard:
            indices = dict.fromkeys(("process_index", "local_process_index"), self.me.shard)
            args.__class__ = type(type(args).__name__, (type(args),), indices)
            args.load_best_model_at_end = False
            args.save_strategy = type(args.save_strategy)("no")
            state.is_world_process_zero = state.is_local_process_zero = False

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: Any, **given: Any) -> None:
        self.on_init_end(args, state, control)  # in case it came by add_callback
        self._site.open(given["model"], [given["optimizer"]], state.global_step or None, state.max_steps)
        if (devices := max(args.n_gpu, args.world_size)) != self.me.ranks and self.me.shards > 1:
            self._site.refuse(f"The Trainer would use {devices} devices, at a site of {self.me.ranks} ranks.")

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if not self._site.begin_batch():
            control.should_training_stop = True

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._site.end_batch()
        self._before_saving(state, control, self._saves == "steps" and state.global_step % state.save_steps == 0)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._before_saving(state, control, self._saves == "epoch")

    def _before_saving(self, state: TrainerState, control: TrainerControl, is_due: bool) -> None:
        """A checkpoint that is not validated keeps the first site's own weights, which are up to a round newer."""
        if is_due or (self._saves == "best" and control.should_evaluate):
            self._site.keep_own_weights(state.global_step)
        if control.should_evaluate:
            self._site.show_shared()

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any) -> None:
        given["metrics"].update(self._site.means(given["metrics"]))

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any) -> None:
        self._site.log(given["logs"])

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._site.close()
