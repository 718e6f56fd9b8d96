"""Everyday idioms of training scripts, run by test_idioms.py on two sites. Rank 0 coordinates each in turn."""

import contextlib
import copy
import itertools
import math
import os
import pickle
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import toys
from mpi4py import MPI
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import prune

import mpifgm

ROOT, WORLD = Path(sys.argv[1]), MPI.COMM_WORLD
SPARSE = {"density": 0.1}
SCENARIOS = []


def scenario(*cases, status=0):
    """Each case is the arguments of one run; with several statuses, the same run is started again for each."""

    def listed(function):
        for case, expected in itertools.product(cases or [()], np.ravel(status)):
            SCENARIOS.append((function, case, expected))
        return function

    return listed


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 3))


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.02)


def batches(me, start=0, stop=40):
    data = toys.blobs(me.index)
    return ((number, *data[number % 10 * 20 : number % 10 * 20 + 20]) for number in range(start, stop))


def learn(model, optimizer, x, y, loss=nn.functional.cross_entropy):
    optimizer.zero_grad()
    loss(model(x), y).backward()
    optimizer.step()


def wait_for(path):
    while not path.exists():
        time.sleep(0.02)


def interrupt(me):
    if me.index:
        os.kill(os.getpid(), signal.SIGUSR1)
    time.sleep(0.1)


@scenario(("fgm", {}), ("fgm", SPARSE), ("dms", {}), ("consensus", {}), ("periodic", SPARSE))
def swapping(me, out, protocol, sync):
    """Site 2 validates other weights, in inference mode, until site 1 has trained all its batches."""
    model = network()
    optimizer, trained = adam(model), out.with_suffix(".trained")
    with mpifgm.join(model, optimizer, out=out, protocol={"name": protocol}, sync=sync) as site:
        for number, x, y in batches(me, stop=90):
            learn(model, optimizer, x, y)
            assert model[0].weight.mean().abs() < 1
            if me.index and number == 10:
                own = copy.deepcopy(model.state_dict())
                model.load_state_dict({name: tensor + 100 for name, tensor in own.items()})
                wait_for(trained)
                assert torch.equal(model[0].weight, own["0.weight"] + 100)
                model.load_state_dict(own)
                with torch.inference_mode(), site.shared():
                    model(x)
        trained.touch()
    return model


@scenario()
def autocasting(me, out):
    model = network()
    optimizer = adam(model)
    with mpifgm.join(model, optimizer, out=out, sync={"low_rank": 1}), torch.autocast("cpu", cache_enabled=False):
        for _, x, y in batches(me):
            learn(model, optimizer, x, y)
    return model


@scenario(("all",), ("one",))
def restoring_the_best(me, out, who):
    model, best = network(), out.with_suffix(".best")
    optimizer = adam(model)
    with mpifgm.join(model, optimizer, out=out, sync=SPARSE) as site:
        for number, x, y in batches(me, stop=80):
            learn(model, optimizer, x, y)
            if (me.index, number) == (0, 70):  # By now the shared model has learnt, however late its rounds are.
                with site.shared():
                    save_file(model.state_dict(), best)
        site.mean(0)
        if who == "all" or me.index:
            model.load_state_dict(load_file(best))
    assert all(torch.equal(tensor, load_file(best)[name]) for name, tensor in model.state_dict().items())
    return model


@scenario()
def stopped_while_showing(me, out):
    """The run must not end, and write the final weights, while site 2 looks at the shared ones."""
    model = network()
    optimizer = adam(model)
    with mpifgm.join(model, optimizer, out=out) as site:
        for number, x, y in batches(me, stop=1000):
            learn(model, optimizer, x, y)
            if (me.index, number) == (0, 40):
                wait_for(out.with_suffix(".showing"))
                site.stop()
            if (me.index, number) == (1, 20):
                with site.shared():
                    shown = model[0].weight.clone()
                    out.with_suffix(".showing").touch()
                    time.sleep(3)
                    assert torch.equal(shown, model[0].weight) and not (out / "model.safetensors").exists()
    return model


@scenario(status=(75, 0))
def scheduled_by_numpy(me, out):
    """The signal comes between the optimiser's step and the scheduler's, where the loop then dawdles."""
    model = network()
    optimizer = adam(model)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 40))
    with mpifgm.join(model, optimizer, out=out, state={"scheduler": scheduler}) as site:
        assert scheduler.last_epoch == (first := site.steps)
        for number, x, y in batches(me, first, 40 if first else 10**6):
            learn(model, optimizer, x, y)
            if number == 15 and not first:
                interrupt(me)
                time.sleep(0.8)
            scheduler.step()
            time.sleep(0.02 * (not first))
    return model


@scenario(("free",), ("lockstep",), status=(75, 0))
def adding_parameters(me, out, timing):
    """A loss's own from the start, and an adapter later: at other batches, from other seeds, in the model's middle."""
    model, centres, resumed = network(), nn.Parameter(torch.zeros(3, 3)), (out / "checkpoints").exists()
    optimizer = torch.optim.Adam([*model.parameters(), centres], 0.02)

    def adapt():
        torch.manual_seed(me.index)
        model[1] = nn.Sequential(nn.ReLU(), nn.Linear(32, 32))
        optimizer.add_param_group({"params": model[1].parameters()})

    if resumed:
        adapt()
    loss = lambda output, y: nn.functional.cross_entropy(output + centres[y].mean(0), y)  # noqa: E731
    with mpifgm.join(model, optimizer, out=out, timing=timing, sync=SPARSE) as site:
        first = site.steps
        for number, x, y in batches(me, first, first + 30 if resumed else 10**6):
            if not resumed and number == 5 + 20 * me.index:
                adapt()
            learn(model, optimizer, x, y, loss)
            if not resumed and number == 50:
                interrupt(me)
    assert centres.any()
    return nn.ParameterDict({"centres": centres, "model": model})


@scenario()
def several_optimisers(me, out):
    first, _, last = network()
    parts = nn.ModuleDict({"first": first, "last": last})
    optimizers = [adam(first), adam(last)]
    with mpifgm.join(parts, optimizers, out=out) as site:
        for _, x, y in batches(me):
            hidden = first(x).relu()
            learn(last, optimizers[1], hidden.detach(), y)
            learn(last, optimizers[0], hidden, y)
        assert site.steps == 40
    return parts


class TwoPass(torch.optim.Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {})
        self.base_optimizer = adam(model)


@scenario()
def sharpness_aware(me, out):
    model = network()
    optimizer = TwoPass(model)
    with mpifgm.join(model, optimizer, out=out) as site:
        for _, x, y in batches(me):
            model(x)
            model[0].weight.data += 100
            model.zero_grad()
            model(x)
            model[0].weight.data -= 100
            learn(model, optimizer.base_optimizer, x, y)
        assert site.steps == 40
    assert model[0].weight.mean().abs() < 1
    return model


class Slow(torch.optim.SGD):
    def step(self):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter].setdefault("z", parameter.detach().clone())


@scenario(status=2)
def second_copy(me, out):
    model = network()
    with mpifgm.join(model, optimizer := Slow(model.parameters(), 0.01), out=out):
        for _, x, y in batches(me):
            learn(model, optimizer, x, y)


class Odd(nn.Module):
    """Buffers that start at infinity, grow, or are sparse; an integer tensor first; a teacher that is moved by hand."""

    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("least", torch.tensor([math.inf, math.inf]))
        self.register_buffer("cache", torch.zeros(2))
        self.register_buffer("graph", torch.eye(3).to_sparse())
        self.student, self.teacher = network(), network().requires_grad_(False)

    def forward(self, x, longest=2):
        self.least[0] = min(self.least[0], x.min())
        if longest > len(self.cache):
            self.cache = torch.arange(float(longest))
        self.teacher[0].weight.lerp_(self.student[0].weight.detach(), 0.1)
        return self.student(x)


@scenario()
def odd_tensors(me, out):
    model = Odd()
    with mpifgm.join(model, optimizer := adam(model.student), out=out):
        for number, x, y in batches(me):
            learn(lambda x, number=number: model(x, number * me.index), optimizer, x, y)
    assert len(model.cache) == 39 and model.least[0] < 0 and model.least[1] == math.inf
    del model.graph
    return model


@scenario(("method",), ("wrapper",), ("script",))
def compiled(me, out, way):
    plain = network()
    model = {"wrapper": lambda m: torch.compile(m, backend="eager", fullgraph=True), "script": torch.jit.script}.get(
        way, lambda m: m.compile(backend="eager", fullgraph=True) or m
    )(plain)
    with mpifgm.join(model, optimizer := adam(model), out=out) as site:
        for _, x, y in batches(me):
            learn(model, optimizer, x, y)
    assert site.steps == 40 and load_file(out / "model.safetensors").keys() == network().state_dict().keys()
    return plain


@scenario(status=1)
def stranger(me, out):
    model = network()
    with mpifgm.join(model, optimizer := adam(model), out=out):
        for _, x, y in batches(me):
            learn(model, optimizer, x, y)
        model.extra = nn.Parameter(torch.tensor(float(me.index)))


@scenario(status=1)
def uncounted(me, out):
    model = network()
    optimizer = adam(model)
    with mpifgm.join(model, out=out):
        for _, x, y in batches(me):
            learn(model, optimizer, x, y)
    return model


@scenario(("free",), ("lockstep",), ("serial",))
def taking_means(me, out, timing):
    """At other batches on each site, with checkpoints all the while, and after site 1 has left."""
    model = network()
    keys = {"timing": timing, "checkpoint": {"every": 0.02}, "tensorboard": timing == "free"}
    with mpifgm.join(model, optimizer := adam(model), out=out, **keys) as site:
        assert site.mean(torch.tensor(me.index), weight=1 + 2 * me.index) == 0.75
        means = []
        for number, x, y in batches(me, stop=20 + 40 * me.index):
            learn(model, optimizer, x, y)
            site.log({"number": number, "bias": model[2].bias[0]})
            if (number + 1) % (5 + 5 * me.index) == 0:
                means.append(site.mean(me.index))
        assert means == [0.5] * 4 + [1, 1] * me.index
    return model


@scenario(status=(75, 0))
def own_checkpoint(me, out):
    model, resumed = network(), (out / "checkpoints").exists()
    model[2].bias.data += 50 * resumed
    with mpifgm.join(model, optimizer := adam(model), out=out, restore=False) as site:
        assert (site.steps > 0, model[2].bias.min() > 40, len(optimizer.state)) == (resumed, resumed, 0)
        for number, x, y in batches(me, stop=40 if resumed else 10**6):
            learn(model, optimizer, x, y)
            if number == 15 and not resumed:
                interrupt(me)
    return model


@scenario(("unbroken", 0))
@scenario(("broken", 21), status=(75, 0))
def mixed_precision(me, out, name, signal_at):
    """With accumulation, an average of the weights and a scheduler. The first steps overflow, and are skipped."""
    model = network()
    optimizer, scaler = adam(model), torch.amp.GradScaler("cpu", init_scale=2.0**22)
    average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.9))
    state = {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 7, 0.8), "scaler": scaler, "average": average}
    with mpifgm.join(model, optimizer, out=out, state=state, timing="lockstep", sync=SPARSE) as site:
        first = site.steps
        for number, x, y in batches(me, first):
            for half in (slice(10), slice(10, 20)):
                with torch.autocast("cpu", torch.float16):
                    loss = nn.functional.cross_entropy(model(x[half]), y[half])
                scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            state["scheduler"].step()
            average.update_parameters(model)
            assert site.steps == number + 1
            if signal_at and number == signal_at and not first:
                interrupt(me)
    assert scaler.get_scale() < 2**22
    save_file(average.state_dict(), ROOT / f"average-{name}-{me.index}.safetensors")
    return model


@scenario()
def frozen_base(me, out):
    model = network()
    model[0].requires_grad_(False)
    with mpifgm.join(model, optimizer := adam(model[2]), out=out, save="trained"):
        for _, x, y in batches(me):
            learn(model, optimizer, x, y)
    assert load_file(out / "model.safetensors").keys() == {"2.weight", "2.bias"}
    return model


@scenario()
def frozen_but_moved(me, out):
    model = network()
    model[0].requires_grad_(False)
    with mpifgm.join(model, optimizer := adam(model[2]), out=out, save="trained"):
        for _, x, y in batches(me):
            learn(model, optimizer, x, y)
        model[0].weight.data *= 2  # as when an adapter is merged
    assert load_file(out / "model.safetensors").keys() == {"0.weight", "2.weight", "2.bias"}
    return model


@scenario(("head",), ("clipping",))
def loading_last(me, out, how):
    """Only a part is loaded; or all, by a loop that edits its weights after every step."""
    model, best = network(), network()
    part = (lambda whole: whole[2]) if how == "head" else lambda whole: whole
    with mpifgm.join(model, optimizer := adam(model), out=out, sync=SPARSE):
        for _, x, y in batches(me):
            learn(model, optimizer, x, y)
            if how == "clipping":
                model[0].weight.data.clamp_(-0.3, 0.3)
        part(model).load_state_dict(part(best).state_dict())
    assert all(map(torch.equal, part(model).parameters(), part(best).parameters()))
    return model


@scenario()
def copying(me, out):
    model = network()
    with mpifgm.join(model, optimizer := adam(model), out=out) as site:
        for _, x, y in batches(me):
            assert torch.equal(copy.deepcopy(model)(x), pickle.loads(pickle.dumps(model))(x))
            learn(model, optimizer, x, y)
    assert site.steps == 40
    return model


@scenario()
def straggling(me, out):
    model = network()
    with mpifgm.join(model, optimizer := adam(model), out=out):
        for _, x, y in batches(me):
            time.sleep(0.05 * me.index)
            learn(model, optimizer, x, y)
    return model


@scenario(({},), (SPARSE,))
def pruning(me, out, sync):
    model = network()
    prune.identity(model[0], "weight")
    with mpifgm.join(model, optimizer := adam(model), out=out, sync=sync):
        for number, x, y in batches(me):
            if number % 10 == 9:
                prune.l1_unstructured(model[0], "weight", 0.25)
            learn(model, optimizer, x, y)
    assert set(model[0].weight_mask.unique().tolist()) == {0, 1} and model[0].weight_mask.sum() == 61
    return model


@scenario(({},), (SPARSE,))
def constraining(me, out, sync):
    model = network()
    with mpifgm.join(model, optimizer := adam(model), out=out, sync=sync):
        for _, x, y in batches(me):
            learn(model, optimizer, x, y)
            model[0].weight.data /= model[0].weight.data.norm(dim=1, keepdim=True)
            model[2].weight.data.clamp_(min=0)
    assert torch.allclose(model[0].weight.norm(dim=1), torch.tensor(1.0)) and model[2].weight.min() == 0
    return model


class Folding(nn.Module):
    """Like Microsoft's LoRA layers, it adds its adapter to the frozen weight on eval()."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.base, self.adapter, self.is_folded = nn.Linear(6, 3).requires_grad_(False), nn.Linear(6, 3, False), False

    def train(self, mode=True):
        if mode == self.is_folded:
            self.base.weight.data += self.adapter.weight.data * (-1 if mode else 1)
            self.is_folded = not mode
        return super().train(mode)

    def forward(self, x):
        return self.base(x) if self.is_folded else self.base(x) + self.adapter(x)


@scenario(("inside",), ("before",))
def folding(me, out, when):
    model = Folding()
    with mpifgm.join(model, optimizer := adam(model.adapter), out=out) as site:
        for number, x, y in batches(me):
            learn(model.train(), optimizer, x, y)
            if number % 10 == 9:
                model.train(when == "inside")
                with site.shared():
                    assert torch.allclose(
                        model.eval().base.weight, Folding().base.weight + model.adapter.weight, atol=1e-5
                    )
    assert torch.allclose(model.train().base.weight, Folding().base.weight, atol=1e-5)
    return model


@scenario(("same",), ("others",))
def new_optimisers(me, out, parameters):
    model = network()
    with mpifgm.join(model, optimizer := adam(model[2]), out=out) as site:
        for number, x, y in batches(me):
            if number == 10 or (parameters == "same" and number % 10 == 0):
                optimizer = adam(model if parameters == "same" else model[0])
            learn(model, optimizer, x, y)
    assert site.steps == 40
    return model


@scenario()
def meaning_different_things(me, out):
    model = network()
    with mpifgm.join(model, optimizer := adam(model), out=out, protocol={"name": "periodic", "period": 1000}):
        for _, x, y in batches(me):
            learn(model, optimizer, x, y, lambda output, _: (output.mean(0) - 9 * (1 - 2 * me.index)).square().sum())
    return model


@scenario(status=2)
def data_parallel(me, out):
    torch.distributed.init_process_group("gloo", (ROOT / "group").as_uri(), rank=me.index, world_size=me.count)
    with contextlib.ExitStack() as exits:
        exits.callback(torch.distributed.destroy_process_group)
        model = nn.parallel.DistributedDataParallel(network())
        exits.enter_context(mpifgm.join(model, adam(model), out=out))


@scenario(("all",), ("one",))
def loading_between(me, out, who):
    """The learning rate is tiny, so the run must end at the weights that are loaded."""
    good, model = network(), network()
    optimizer = adam(good)
    for _, x, y in batches(SimpleNamespace(index=0)):
        learn(good, optimizer, x, y)
    save_file(good.state_dict(), out.with_suffix(".safetensors")) if me.index else None
    optimizer = torch.optim.Adam(model.parameters(), 1e-6)
    with mpifgm.join(model, optimizer, out=out, sync=SPARSE):
        for number, x, y in batches(me):
            if number == 10 + 11 * me.index and (who == "all" or me.index):
                model.load_state_dict(good.state_dict())
            learn(model, optimizer, x, y)
    return model


@scenario(status=(0, 0))
def run_again(me, out):
    model = network()
    optimizer = adam(model)
    with mpifgm.join(model, optimizer, out=out) as site:
        first = site.steps
        for _, x, y in batches(me):
            learn(model, optimizer, x, y)
    with out.with_suffix(f".steps-{me.index}").open("a") as file:
        print(first, site.steps, file=file)
    return model


@scenario(status=1)
def merging_for_good(me, out):
    model = network()
    model[0].requires_grad_(False)
    optimizer = adam(model)
    with mpifgm.join(model, optimizer, out=out) as site:
        for _, x, y in batches(me):
            learn(model, optimizer, x, y)
            with site.shared():
                model[0].weight.add_(1.0)
    return model


def name_of(function, case):
    return "-".join(
        [function.__name__, *("sparse" if part == SPARSE else part for part in case if part and part != 21)]
    )


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    chosen = [entry for entry in SCENARIOS if entry[0].__name__ in sys.argv[2:]] or SCENARIOS
    for function, case, expected in chosen:
        name, status = name_of(function, case), 0
        WORLD.Barrier()  # A site's last words on the scenario before must come first.
        if WORLD.rank == 0:
            time.sleep(0.02)  # mpirun passes on each rank's output by itself.
            print(f"== {name}", file=sys.stderr, flush=True)
            status = mpifgm.coordinate(WORLD)
        else:
            try:
                me = mpifgm.init(WORLD, "cpu")
                save_file(function(me, ROOT / name, *case).state_dict(), ROOT / f"{name}-{me.index}.safetensors")
            except SystemExit as exit_:
                status = exit_.code
        assert status == expected, (name, status)
