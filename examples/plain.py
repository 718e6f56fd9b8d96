"""An ordinary PyTorch script. joined.py is the same with five lines changed."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
x, y = (torch.tensor(array) for array in load_digits(return_X_y=True))
x, held_out = x.float() / 16, torch.arange(len(y)) % 5 == 0
rows = torch.where(~held_out)[0]
loader = DataLoader(TensorDataset(x[rows], y[rows]), batch_size=32, shuffle=True)
model = nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)


def train():
    for _ in range(10):
        for inputs, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()


train()
print(f"accuracy {(model.eval()(x[held_out]).argmax(1) == y[held_out]).float().mean():.3f}")
