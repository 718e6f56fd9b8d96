"""Time and memory of a synchronisation for 10 and 100 million parameters, on 2 sites under mpirun."""

import json
import resource
import sys
import tempfile

import psutil
from harness import ALLOCATOR, Ledger, Result, execute, parser

import mpifgm
from mpifgm.runtime.drivers.launch import mpirun_command

WIDTH, ROUNDS = 2236, 3  # 5 million parameters a layer


def rank(layers: int, out: str) -> None:
    """Prints how far this rank's peak memory rose above what training alone needed."""
    import torch
    from mpi4py import MPI

    import mpifgm.api.site  # noqa: F401  (loaded before memory is read)

    def peak() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    if MPI.COMM_WORLD.Get_rank() == 0:
        needed = psutil.Process().memory_info().rss
        mpifgm.coordinate()
    else:
        mpifgm.init(device="cpu")
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(layers)))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)

        def step() -> None:
            optimizer.zero_grad()
            model(torch.randn(2, WIDTH)).square().sum().backward()
            optimizer.step()

        step()
        needed = peak()
        with mpifgm.join(model, optimizer, out=out, protocol={"name": "periodic", "period": 1}, sync={"max_lag": 0}):
            for _ in range(ROUNDS):
                step()
    print(json.dumps(peak() - needed), flush=True)


def measure(layers: int) -> Result:
    command, environment = mpirun_command(3)
    environment = {name: value for name, value in environment.items() if name not in ALLOCATOR}
    with tempfile.TemporaryDirectory() as scratch:
        command += [sys.executable, __file__, "--rank", str(layers), scratch]
        extra = [int(line) for line in execute(command, environment=environment)[0].split()]
        summary = mpifgm.Run(scratch).summary()
    return {
        "parameters": summary["parameters"],
        "seconds_a_round": summary["train_seconds"] / ROUNDS,
        "bytes_a_round": summary["bytes_up"] // ROUNDS + summary["bytes_down"] // ROUNDS,
        "extra_copies": sorted(size / 4 / summary["parameters"] for size in extra),
    }


if __name__ == "__main__":
    command_line = parser(__doc__)
    command_line.add_argument("--rank", nargs=2, help="used by the ranks themselves")
    if chosen := command_line.parse_args().rank:
        rank(int(chosen[0]), chosen[1])
    else:
        for count in (2, 20):
            Ledger("size").measure(f"{count} layers", lambda count=count: measure(count))
