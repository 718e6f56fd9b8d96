"""PyTorch's DDP, PowerSGD and periodic averager beside mpifgm: LeNet, 4 sites, 2,000 batches.

peers   tune each of PyTorch's methods on the validation split, then test it on three seeds
own     the `mnist` preset on three seeds, simulated
"""

import argparse

from harness import HERE, LINK, SEEDS, VALIDATION, Ledger, Result, parser, script, train

LEDGER = Ledger("peers")
FAST = f"{LINK} 10gbit"


def peer(options: argparse.Namespace, arguments: str) -> Result:
    def method() -> Result:
        words = arguments.split()
        if options.data:
            words += ["--data", options.data]
        (printed,), link = script(1, HERE / "peer_worker.py", *words, wrapper=FAST)
        return printed | link

    return LEDGER.measure(arguments, method)


def validate(options: argparse.Namespace, method: str, rate: float) -> float:
    return peer(options, f"{method} --lr {rate} --holdout {VALIDATION:.4f}")["accuracy"]


def tuned_rate(options: argparse.Namespace, method: str) -> float:
    """Double or halve the learning rate for as long as validation accuracy improves."""
    scores: dict[float, float] = {}
    best = 4e-3
    while untried := [rate for rate in (best, best / 2, best * 2) if rate not in scores]:
        scores[untried[0]] = validate(options, method, untried[0])
        best = max(scores, key=scores.__getitem__)
    return best


def test(options: argparse.Namespace, method: str, rate: float) -> None:
    for seed in SEEDS:
        peer(options, f"{method} --lr {rate} --seed {seed}")


def peers(options: argparse.Namespace) -> None:
    """PowerSGD's two cheapest ranks are both reported, so no rank is chosen."""
    for method in ("ddp --setting 0", "powersgd --setting 1", "powersgd --setting 2"):
        test(options, method, tuned_rate(options, method))
    methods = [f"averager --setting {period}" for period in (16, 64)]
    rate = tuned_rate(options, methods[0])
    test(options, max(methods, key=lambda method: validate(options, method, rate)), rate)


def own(options: argparse.Namespace) -> None:
    for seed in SEEDS:
        words = f"mnist seed={seed} threads=1 evaluation.every=0 --sites 4 --simulate"
        LEDGER.measure(f"mpifgm seed={seed}", lambda words=words: train(words, options.data))


PARTS = {"peers": peers, "own": own}

if __name__ == "__main__":
    chosen = parser(__doc__, PARTS).parse_args()
    for part in chosen.parts:
        PARTS[part](chosen)
