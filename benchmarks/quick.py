"""A small version of every headline, in a few minutes. It keeps no results.

The text is the first .txt file or tar archive in --data, or else the top of Python's standard library. In a run this
short, the sparse codec has delivered too little to match its peers. Without root there is no counted link, so
LeNet's peers and the slow link are left out.
"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from gpt import last_line
from harness import HERE, LINK, parser, script, train

from mpifgm.data.config import DataConfig
from mpifgm.data.text import Text

GPT, LENET_BATCHES, TOKENS = "model.hidden=64 model.heads=2 optimizer.lr=4e-3 stop.batches=1280", 240, 2_000_000
PEERS = {  # where gpt.py's searches begin
    "DDP": "ddp",
    "DiLoCo": "diloco --momentum=0.65 --outer-lr=0.7 --period=32",
    "SparseLoCo": "sparseloco --momentum=0.9 --outer-lr=1.4 --period=8 --density=0.0078125",
}


def show(label: str, score: str, size: int, note: str = "") -> None:
    print(f"  {label:<24}{score:>8}{size / 1e6:>12,.2f} MB  {note}", flush=True)


def some_tokens(data: str | None) -> np.ndarray:
    if texts := sorted(path for pattern in ("*.txt", "*.tar*") if data for path in Path(data).glob(pattern)):
        return Text(texts[0], DataConfig()).tokens[:TOKENS]
    return np.frombuffer(b"".join(map(Path.read_bytes, sorted(Path(os.__file__).parent.glob("*.py")))), np.uint8)


def language_model(data: str | None) -> None:
    print("A GPT on 4 sites: held-out loss, and payload bytes")
    with tempfile.NamedTemporaryFile(suffix=".npy") as file:
        np.save(file.name, some_tokens(data))
        ours = train(f"gpt {GPT} evaluation.every=0 --sites 4", file.name)
        show("mpifgm", f"{ours['loss']:.3f}", ours["bytes_total"])
        for label, words in PEERS.items():
            method, *flags = words.split()
            keys = [*GPT.split(), f"data.path={file.name}"]
            peer = last_line([sys.executable, str(HERE / "gpt_peers.py"), method, *keys, *flags])
            show(label, f"{peer['loss']:.3f}", peer["bytes"])


def lenet(data: str | None) -> None:
    print("LeNet on 4 sites: test accuracy, and bytes")
    counts, words = os.geteuid() == 0, f"mnist stop.batches={LENET_BATCHES} evaluation.every=0 --sites 4"
    for label, wrapper in [("mpifgm", None), *[("mpifgm at 2 Mbit/s", f"{LINK} 2mbit")] * counts]:
        ours = train(words, data, wrapper)
        size = ours.get("link_bytes", ours["bytes_total"])
        show(label, f"{ours['accuracy']:.2%}", size, f"in {ours['train_seconds']:.0f} s")
    peers = {"DDP": "ddp --setting 0 --lr 0.008", "PowerSGD, rank 2": "powersgd --setting 2 --lr 0.004"}
    for label, words in peers.items() if counts else ():
        flags = [*words.split(), f"--batches={LENET_BATCHES}", *["--data", data] * bool(data)]
        (peer,), link = script(1, HERE / "peer_worker.py", *flags, wrapper=f"{LINK} 10gbit")
        show(label, f"{peer['accuracy']:.2%}", link["link_bytes"])


if __name__ == "__main__":
    folder = parser(__doc__).parse_args().data
    language_model(folder)
    lenet(folder)
