"""Scripts for torchrun in three styles, on the device that is named. Each saves its model on the CPU, as own.pt."""

import os
import sys

import torch
import torch.distributed as dist
from ddp_script import digits
from torch import nn

STYLE, DEVICE = sys.argv[1:] if __name__ == "__main__" else ("", "cpu")
BATCHES = 40


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 10))


def plain(model, x, y):
    assert not torch.cuda.is_initialized()
    device = torch.device(DEVICE, int(os.environ["LOCAL_RANK"])) if DEVICE == "cuda" else torch.device("cpu")
    if DEVICE == "cuda":
        torch.cuda.set_device(device)
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    wrapped = nn.parallel.DistributedDataParallel(model.to(device))
    compiled = torch.compile(wrapped, backend="inductor" if DEVICE == "cuda" else "aot_eager")
    optimizer, scaler = torch.optim.AdamW(model.parameters(), 1e-2), torch.amp.GradScaler(DEVICE)
    torch.manual_seed(dist.get_rank())
    for rows in torch.randint(1400, (BATCHES, 32)):
        optimizer.zero_grad()
        with torch.autocast(DEVICE):
            loss = nn.functional.cross_entropy(compiled(x[rows].to(device)), y[rows].to(device))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


def under_lightning(model, x, y):
    import lightning
    from lightning.pytorch.callbacks import WeightAveraging

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return nn.functional.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-2)

    places = {"devices": int(os.environ["LOCAL_WORLD_SIZE"]), "num_nodes": int(os.environ["GROUP_WORLD_SIZE"])}
    how = {"precision": "bf16-mixed", "sync_batchnorm": DEVICE == "cuda", "strategy": "ddp", "logger": False}
    average = WeightAveraging(use_buffers=False, avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.5))
    trainer = lightning.Trainer(accelerator=DEVICE, max_steps=BATCHES, callbacks=[average], **places, **how)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x[:1400], y[:1400]), 32))


def under_trainer(model, x, y):
    from transformers import Trainer, TrainingArguments

    class Module(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, x, labels):
            return {"loss": nn.functional.cross_entropy(self.model(x), labels)}

    how = {"learning_rate": 1e-2, "per_device_train_batch_size": 32, "use_cpu": DEVICE == "cpu", "bf16": True}
    rows = [{"x": row, "labels": label} for row, label in zip(x[:1400], y, strict=False)]
    Trainer(Module(), TrainingArguments("trainer", max_steps=BATCHES, **how), train_dataset=rows).train()


if __name__ == "__main__":
    {"plain": plain, "lightning": under_lightning, "trainer": under_trainer}[STYLE](network := build(), *digits())
    torch.save(network.cpu().state_dict(), f"own-{os.environ['RANK']}.pt")
