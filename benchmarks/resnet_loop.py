"""torchvision's ResNet-18 on 19,200 MNIST images, once each. Run by own_models.py, with and without mpirun."""

import argparse
import json

import torch
import torchvision

import mpifgm
from mpifgm.compression.segments import digest
from mpifgm.data.config import DataConfig
from mpifgm.data.embedded import fetch_mnist, mnist

EXAMPLES, BATCH = 19_200, 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data")
parser.add_argument("--out")
options = parser.parse_args()

me = mpifgm.init()
fetch_mnist(data := DataConfig(name="mnist", path=options.data))
train, test = mnist(data, "train"), mnist(data, "t10k")
torch.manual_seed(0)
model = torchvision.models.resnet18(num_classes=10).to(me.device)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
batches = torch.arange(EXAMPLES).split(BATCH)[me.index :: me.count]
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, len(batches))


def images(source, rows: torch.Tensor) -> torch.Tensor:
    return (torch.from_numpy(source.x[rows]) / 255).expand(-1, 3, -1, -1).to(me.device)


with mpifgm.join(model, optimizer, out=options.out, checkpoint={"every": 0}):
    for rows in batches:
        optimizer.zero_grad()
        labels = torch.from_numpy(train.labels[rows]).to(me.device)
        torch.nn.functional.cross_entropy(model(images(train, rows)), labels).backward()
        optimizer.step()
        scheduler.step()

with torch.no_grad():
    guesses = torch.cat([model.eval()(images(test, rows)).argmax(1) for rows in torch.arange(10_000).split(500)])
state = digest(tensor.cpu().numpy() for tensor in model.state_dict().values())
print(json.dumps({"accuracy": (guesses.cpu().numpy() == test.labels).mean(), "digest": state.hex()}), flush=True)
