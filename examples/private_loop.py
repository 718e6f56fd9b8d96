"""A loop that keeps each example private with Opacus. `join` needs to know nothing of that.

mpirun -n 3 python examples/private_loop.py
"""

import torch
from opacus import PrivacyEngine
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import mpifgm

EPSILON, DELTA, EPOCHS = 8.0, 1e-5, 15

me = mpifgm.init(device="cpu")
pixels, labels = load_digits(return_X_y=True)
x, y = torch.tensor(pixels / 8 - 1, dtype=torch.float32), torch.tensor(labels)
own = TensorDataset(x[300:][me.index :: me.count], y[300:][me.index :: me.count])

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 48), nn.Tanh(), nn.Linear(48, 10))
# Whoever knew the seed could take the noise away again, and torch.manual_seed keeps only 32 bits of one.
torch.set_rng_state(mpifgm.secret_generator().get_state())
engine = PrivacyEngine()
model, optimizer, loader = engine.make_private_with_epsilon(
    module=model,
    optimizer=torch.optim.Adam(model.parameters(), 0.01),
    data_loader=DataLoader(own, batch_size=128),
    target_epsilon=EPSILON,
    target_delta=DELTA,
    epochs=EPOCHS,
    max_grad_norm=1.0,
)

# A resume would train some batches again, and this loop's accountant would not count them. So it keeps no checkpoints.
with mpifgm.join(model, optimizer, out="runs/private", total_steps=EPOCHS * len(loader), checkpoint={"every": 0}):
    for _ in range(EPOCHS):
        for batch, targets in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch), targets).backward()
            optimizer.step()

accuracy = (model.eval()(x[:300]).argmax(1) == y[:300]).float().mean()
print(f"site {me.index + 1}: epsilon {engine.get_epsilon(DELTA):.2f}, accuracy {accuracy:.3f}")
