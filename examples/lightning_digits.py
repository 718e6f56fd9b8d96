"""Lightning with early stopping, on scikit-learn's digits. Needs mpifgm's `lightning` extra.

mpirun -n 3 python examples/lightning_digits.py --out runs/lightning    # the same command resumes
"""

import argparse
import json
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from mpifgm.integrations.lightning import SiteCallback  # changed

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--out", type=Path, default="runs/lightning")
options = parser.parse_args()

site = SiteCallback(out=options.out)  # changed


class Digits(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        self.log("loss", loss := nn.functional.cross_entropy(self.layers(batch[0]), batch[1]))
        return loss

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", nn.functional.cross_entropy(self.layers(batch[0]), batch[1]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 5e-3)


def loader(rows: torch.Tensor, shuffle: bool) -> DataLoader:
    rows = rows[site.me.index :: site.me.count]  # changed
    return DataLoader(TensorDataset(x[rows], y[rows]), batch_size=16, shuffle=shuffle)


torch.manual_seed(0)
pixels, labels = load_digits(return_X_y=True)
x, y = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels)
training, validation, test = torch.randperm(len(y)).split([1200, 297, 300])
model, last = Digits(), options.out / "lightning" / "last.ckpt"
callbacks = [EarlyStopping("val_loss", patience=4), ModelCheckpoint(last.parent, monitor="val_loss", save_last=True)]
callbacks.append(site)  # changed
trainer = lightning.Trainer(
    max_epochs=100, callbacks=callbacks, logger=CSVLogger(options.out), log_every_n_steps=10, enable_progress_bar=False
)
trainer.fit(model, loader(training, True), loader(validation, False), ckpt_path=last if last.exists() else None)
accuracy = (model.layers(x[test]).argmax(1) == y[test]).float().mean().item()
print(json.dumps({"epochs": trainer.current_epoch, "accuracy": accuracy}) + "\n", end="")
