"""Lightning's Trainer as a site. Needs the `lightning` extra."""

import os
import tempfile
import uuid
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_only

from mpifgm.api.site import DEEPSPEED, PathLike
from mpifgm.errors import Refusal
from mpifgm.integrations.base import FrameworkSite


class _OwnCheckpoints:
    """Only the first site writes where the script says. Another keeps its copies aside, and reads those back."""

    def __init__(self, strategy: Any) -> None:
        self._folder, self._copies = tempfile.TemporaryDirectory(), dict[Path, Path]()
        self._save, self._load = strategy.save_checkpoint, strategy.load_checkpoint
        strategy.save_checkpoint, strategy.load_checkpoint = self.save, self.load
        strategy.remove_checkpoint = self.remove

    def save(self, checkpoint: Any, filepath: PathLike, *args: Any, **kwargs: Any) -> None:
        copy = self._copies.setdefault(Path(filepath).absolute(), Path(self._folder.name, f"{uuid.uuid4()}.ckpt"))
        self._save(checkpoint, copy, *args, **kwargs)

    def load(self, checkpoint_path: PathLike, *args: Any, **kwargs: Any) -> Any:
        return self._load(self._copies.get(Path(checkpoint_path).absolute(), checkpoint_path), *args, **kwargs)

    def link(self, trainer: Trainer, filepath: PathLike, linkpath: PathLike) -> None:
        self._copies[Path(linkpath).absolute()] = self._copies[Path(filepath).absolute()]

    def remove(self, filepath: PathLike) -> None:
        copy = self._copies.pop(Path(filepath).absolute(), None)
        if copy and copy.is_file() and copy not in self._copies.values():
            copy.unlink()


class SiteCallback(Callback):
    """`out`, `config` and `tables` are as for `join`. `me` is what `init` returns, which this calls."""

    def __init__(self, out: PathLike | None = None, config: PathLike | None = None, **tables: Any) -> None:
        self._site = FrameworkSite(out, config, tables)
        self.me = self._site.me
        self._steps = 0
        # Lightning would take the job's tasks for its own ranks, and refuse their number.
        for name in ("SLURM_NTASKS", "SLURM_NTASKS_PER_NODE"):
            os.environ.pop(name, None)
        self._silence_other_loggers()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._silence_other_loggers()
        if "DeepSpeed" in type(trainer.strategy).__name__:
            raise Refusal(DEEPSPEED)
        # First, so that early stopping and checkpoints see the means. The list is being walked, so it stays.
        trainer.callbacks = [self, *(other for other in trainer.callbacks if other is not self)]  # type: ignore[attr-defined]
        if not self._site.writes:
            own = getattr(trainer.strategy.save_checkpoint, "__self__", None)
            own = own if isinstance(own, _OwnCheckpoints) else _OwnCheckpoints(trainer.strategy)
            for callback in trainer.checkpoint_callbacks:  # The files that it finds are the first site's.
                vars(callback).update(_enable_version_counter=False, _link_checkpoint=own.link)
            if bar := trainer.progress_bar_callback:
                bar.disable()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._steps = trainer.global_step
        total_steps = trainer.estimated_stepping_batches if trainer.max_epochs != -1 else trainer.max_steps
        self._site.open(pl_module, trainer.optimizers, trainer.global_step if trainer.ckpt_path else None, total_steps)
        if trainer.world_size != self.me.ranks and self.me.shards > 1:
            self._site.refuse(f"Lightning trains on {trainer.world_size} devices, at a site of {self.me.ranks} ranks.")
        run_last_hooks = trainer.fit_loop.on_run_end  # This calls every `on_train_end`, such as a moving average's.

        def end() -> None:
            del trainer.fit_loop.on_run_end
            self._site.close_with(run_last_hooks)

        trainer.fit_loop.on_run_end = end  # type: ignore[method-assign]

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, *args: Any) -> None:
        if not self._site.begin_batch():
            trainer.should_stop = True
        self._site.note_batch(batch)

    def on_before_optimizer_step(self, *args: Any) -> None:
        self._site.begin_batch()  # The batch itself may have unfrozen some parameters.

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if trainer.global_step != self._steps:  # not while gradients accumulate
            self._steps = trainer.global_step
            self._site.end_batch()
            if self._steps % max(1, trainer.log_every_n_steps) == 0:  # type: ignore[attr-defined]
                self._site.log(trainer.callback_metrics)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._site.show_shared()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._agree(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The module's own hook comes after this one and before early stopping, and it may log too."""
        self._site.show_shared()
        hook, was_set = pl_module.on_train_epoch_end, vars(pl_module).get("on_train_epoch_end")

        def then_agree() -> None:
            del pl_module.on_train_epoch_end
            vars(pl_module).update({"on_train_epoch_end": was_set} if was_set else {})
            hook()
            self._agree(trainer)

        pl_module.on_train_epoch_end = then_agree  # type: ignore[method-assign]

    def on_save_checkpoint(self, trainer: Trainer, *args: Any) -> None:
        self._site.keep_own_weights(trainer.global_step)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        vars(trainer.fit_loop).pop("on_run_end", None)
        self._site.close(exception)

    def _silence_other_loggers(self) -> None:
        rank_zero_only.rank = self.me.shard  # type: ignore[attr-defined]

    def _agree(self, trainer: Trainer) -> None:
        """In place, because Lightning reads its metrics anew from its own store."""
        metrics = {name: value for name, value in trainer.callback_metrics.items() if value.is_floating_point()}
        with torch.inference_mode():
            for name, mean in self._site.means(metrics).items():
                metrics[name].fill_(mean)
        self._site.log(metrics)
