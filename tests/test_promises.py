"""What DDP promises a script, which `mpifgm launch` must keep too."""

import json
import signal
import subprocess

import pytest
import torch
from ddp_script import accuracy, build, digits
from safetensors.torch import load_file
from support import PROGRAM, TESTS, cli, wait_until, weights
from test_launch import launch, launch_text, score, told

import mpifgm

pytestmark = pytest.mark.slow
OPENING = f"""
import atexit, copy, os, signal, sys, time
sys.path.append({str(TESTS)!r})
from pathlib import Path
import torch, torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from ddp_script import build, digits
dist.init_process_group("gloo")
rank, (x, y), model = dist.get_rank(), digits(), build()
wrapped, optimizer = DDP(model), torch.optim.Adam(model.parameters(), 3e-3)
torch.manual_seed(rank)
def backward():
    rows = torch.randint(1400, (32,))
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(wrapped(x[rows]), y[rows]).backward()
def train(count):
    for _ in range(count):
        backward()
        optimizer.step()
"""
TRAINED = 0.8  # Forty batches give about 0.86.


def succeeds(folder, text, **how):
    done = launch_text(folder, OPENING + text, **how)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


@pytest.mark.parametrize(
    ("seed", "sites", "ranks", "keys"),
    [
        (1, 2, 1, ""),
        (2, 2, 2, ""),
        (3, 3, 1, "sync.max_lag=3"),
        (4, 2, 2, "sync.max_lag=1"),
        (7, 2, 1, "protocol.name=dms"),
        (8, 2, 1, "protocol.threshold=0.5"),
    ],
)
def test_under_any_mix_of_idioms_all_ranks_read_one_model_and_save_what_they_scored(tmp_path, seed, sites, ranks, keys):
    settings = [f"--set={key}" for key in keys.split()]
    done = launch(tmp_path, *settings, TESTS / "mixed_script.py", seed, sites=sites, ranks=ranks)
    assert done.returncode == 0, done.stderr[-3000:]
    notes = told(tmp_path, sites * ranks)
    for moment in {moment for own in notes for moment in own["seen"]}:
        assert len({own["seen"][moment] for own in notes if moment in own["seen"]}) == 1, moment
    model = build()
    for file in sorted(tmp_path.glob("[0-9]*.pt"), key=lambda file: int(file.stem)):
        model.load_state_dict(torch.load(file))
        assert model(digits()[0][1400:]).sum().item() == pytest.approx(notes[0]["scored"][file.stem], rel=1e-5)
    assert accuracy(model) > 0.75 and model[0].weight[:, ::4].any() != notes[0]["has_a_mask"]
    assert all(torch.equal(value, weights(tmp_path / "run")[name]) for name, value in model.state_dict().items())


HANDLERS = {
    signal.SIGTERM: """
asked = []
signal.signal(signal.SIGTERM, lambda *_: asked.append(1))
while not asked:
    train(1)
rank or torch.save(model.state_dict(), "own.pt")
""",
    signal.SIGINT: """
try:
    train(10**6)
except KeyboardInterrupt:
    rank or torch.save(model.state_dict(), "own.pt")
    raise
""",
}


@pytest.mark.parametrize("number", HANDLERS)
def test_a_signal_reaches_the_script_and_the_next_start_keeps_the_stopped_model(tmp_path, number):
    text = f"{OPENING}train(40)\nPath(f'ready-{{rank}}').touch(){HANDLERS[number]}"
    (tmp_path / "script.py").write_text(text)
    command = [*PROGRAM, "launch", "--sites", "2", "--out", "run", "script.py"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as job:
        try:
            wait_until(lambda: len(list(tmp_path.glob("ready-*"))) == 2)
        finally:
            job.send_signal(number)
        said = job.communicate(timeout=60)[1]
    assert job.returncode == 75 and "Traceback" not in said, said
    assert score(torch.load(tmp_path / "own.pt")) > TRAINED
    stopped = (tmp_path / "run" / "shared-model.safetensors").read_bytes()
    succeeds(tmp_path, "train(1)")
    assert [file.read_bytes() for file in (tmp_path / "run" / "earlier").iterdir()] == [stopped]


@pytest.mark.parametrize(
    ("text", "status", "words"),
    [
        ("train(80)\n1 / 0", 1, "ZeroDivisionError"),
        ("train(80 + 60 * rank)", 1, "has trained on at site 2"),
        ("train(80)\nrank and backward()\ntrain(1)\ndist.barrier()", 1, "its own gradients"),
    ],
)
def test_a_job_that_fails_says_why_and_leaves_its_shared_model(tmp_path, text, status, words):
    done = launch_text(tmp_path, OPENING + text)
    assert done.returncode == status and words in done.stderr, done.stderr
    assert score(load_file(tmp_path / "run" / "shared-model.safetensors")) > TRAINED


STEP_BY_HAND = """
optimizer = torch.optim.Adam(model[0].parameters())
for _ in range(40):
    train(1)
    model[2].weight.data -= 0.1 * model[2].weight.grad
"""
DEALT_OUT = """
class Dealt(torch.optim.SGD):
    def step(self):
        dist.broadcast(model[0].weight.data, 1)
optimizer = Dealt(model.parameters())
train(5)
"""
MASTER_WEIGHTS = """
masters = [parameter.detach().clone() for parameter in model.parameters()]
optimizer = torch.optim.SGD(masters, 0.1)
for _ in range(5):
    backward()
    for parameter, master in zip(model.parameters(), masters):
        parameter.data.copy_(master.sub_(parameter.grad))
"""
BY_ALL_REDUCE = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
weights = torch.ones(9, requires_grad=True)
weights.sum().backward()
dist.all_reduce(weights.grad)
torch.optim.SGD([weights]).step()
"""


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (OPENING + STEP_BY_HAND, "sets 2.weight outside its optimiser"),
        (OPENING + DEALT_OUT, "deals the layers out"),
        (f"{OPENING}optimizer = torch.optim.Adam(model[2 * rank].parameters())\ntrain(5)", "deals the layers out"),
        (OPENING + MASTER_WEIGHTS, "a copy of the weights"),
        (BY_ALL_REDUCE, "averages its gradients itself"),
    ],
    ids=["a step by hand", "layers that are passed round", "layers of its own", "master weights", "all_reduce"],
)
def test_what_would_give_a_wrong_model_is_refused_for_its_true_reason(tmp_path, text, words):
    done = launch_text(tmp_path, text)
    assert (done.returncode, done.stderr.count(words)) == (2, 1) and "Traceback" not in done.stderr, done.stderr


def test_every_way_of_exporting_gives_the_final_model_and_the_summary_has_the_loss(tmp_path):
    text = """
class Net(torch.nn.Sequential): pass
rank or atexit.register(lambda: torch.save(Net(*model), "at-exit.pt"))
rank or atexit.register(lambda: time.sleep(6))
train(40)
if rank == 0:
    torch.jit.script(model.eval()).save("scripted.pt")
    torch.save(wrapped, "wrapper.pt")
    torch.save(model.double().state_dict(), "double.pt")
"""
    (tmp_path / "script.py").write_text(OPENING + text)
    subprocess.run([*PROGRAM, "launch", "--sites", "2", "--out", "run", "script.py"], cwd=tmp_path, check=True)
    final = weights(tmp_path / "run")
    assert score(final) > TRAINED and (tmp_path / "at-exit.pt").stat().st_size > 4 * 19_210
    for state in (torch.jit.load(tmp_path / "scripted.pt").state_dict(), torch.load(tmp_path / "double.pt")):
        assert all(torch.equal(state[name].float(), value) for name, value in final.items())
    assert 0 < mpifgm.Run(tmp_path / "run").summary()["training_loss"] < 1


IDIOMS = {
    "an average swapped in over leftover gradients": """
for _ in range(4):
    train(9)
    backward()
    kept = [parameter.detach().clone() for parameter in model.parameters()]
    model.eval()
    for parameter in model.parameters():
        parameter.data.fill_(7)
    assert all(value.eq(7).all() for value in model.state_dict().values())
    for parameter, value in zip(model.train().parameters(), kept):
        parameter.data.copy_(value)
""",
    "the best of two validations in one round": """
train(40)
best = copy.deepcopy(model.eval().state_dict())
model.train(), train(1), model.eval()
model.load_state_dict(best)
rank or torch.save(best, "own.pt")
""",
    "a validation soon after a load": """
train(40)
model.load_state_dict(loaded := {name: 0.9 * value for name, value in model.state_dict().items()})
train(1)
assert not torch.equal(model.eval()[0].weight, loaded["0.weight"])
""",
    "a score after every step": """
for number in range(40):
    model.train(), train(1)
    with torch.no_grad():
        scores = model.eval()(x)
        assert number % 7 or (model.state_dict() and torch.equal(scores, model(x)))
""",
    "rank 0 saves before all validate, and while all train in eval mode": """
model.register_buffer("count", torch.zeros(1))
wrapped = DDP(model)
for _ in range(4):
    wrapped.train(), train(5)
    rank or model.state_dict()
    dist.barrier()
    with torch.no_grad():
        wrapped.eval()(x)
    train(5)
    rank or model.state_dict()
    train(1)
""",
}


@pytest.mark.parametrize("name", IDIOMS)
def test_an_idiom_reads_what_it_would_under_ddp(tmp_path, name):
    succeeds(tmp_path, IDIOMS[name], ranks=1 + ("rank 0" in name))
    final = weights(tmp_path / "run")
    assert score({name: value for name, value in final.items() if name != "count"}) > 0.75
    for file in tmp_path.glob("own.pt"):
        torch.testing.assert_close(torch.load(file), final, rtol=0, atol=0)


def test_a_distributed_checkpoint_has_one_ranks_optimiser(tmp_path):
    text = """
import torch.distributed.checkpoint as dcp
train(10)
state = {str(number): own for number, own in optimizer.state_dict()["state"].items()}
dcp.async_save(state, checkpoint_id="checkpoint", process_group=dist.new_group(backend="gloo")).result()
rank or torch.save(state, "own.pt")
"""
    succeeds(tmp_path, text)
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(tmp_path / "checkpoint", tmp_path / "saved.pt")
    torch.testing.assert_close(torch.load(tmp_path / "saved.pt"), torch.load(tmp_path / "own.pt"), rtol=0, atol=0)


def test_a_new_head_and_a_second_model_get_rounds_of_their_own(tmp_path):
    text = """
train(10)
for name in ("head", "second"):
    model = torch.nn.Sequential(*model[:2], torch.nn.Linear(256, 10)) if name == "head" else build()
    wrapped, optimizer = DDP(model), torch.optim.Adam(model.parameters(), 3e-3)
    train(40)
    torch.save(model.state_dict(), f"{name}-{rank}.pt")
"""
    succeeds(tmp_path, text, ranks=2)
    for name in ("head", "second"):
        first, *others = (torch.load(tmp_path / f"{name}-{rank}.pt") for rank in range(4))
        torch.testing.assert_close(others, [first] * 3, rtol=0, atol=0)
        assert score(first) > TRAINED
    under_ddp = 2 * 4 * 19_210 * 80
    assert mpifgm.Run(tmp_path / "run").summary()["bytes_total"] < under_ddp / 5


def test_lockstep_gives_the_same_bits_twice(tmp_path):
    (tmp_path / "script.py").write_text(OPENING.replace("rank, (x", "torch.manual_seed(0)\nrank, (x") + "train(30)")
    for _ in range(2):
        assert launch(tmp_path, "--set", "timing=lockstep", "script.py").returncode == 0
    (earlier,) = (tmp_path / "run" / "earlier").iterdir()
    torch.testing.assert_close(load_file(earlier), weights(tmp_path / "run"), rtol=0, atol=0)


def test_a_plan_leaves_the_scripts_files_as_they_were(tmp_path):
    text = """
import shutil, safetensors.torch, numpy, tarfile
Path("log.txt").write_text("begun")
for number in range(99):
    train(1)
    torch.save(model.state_dict(), "model.pt")
    torch.save(model.state_dict(), "draft.pt")
    os.replace("draft.pt", "best.pt")
    safetensors.torch.save_file(model.state_dict(), "model.safetensors")
    numpy.save("losses.npy", [number])
    os.system("rm best.pt")
    tarfile.open("log.txt", "w").close()
    shutil.rmtree("old")
    os.makedirs(f"checkpoint-{number}")
    Path(f"checkpoint-{number}/state.json").write_text("{}")
"""
    names = "log.txt", "model.pt", "best.pt", "model.safetensors", "losses.npy", "old/model.pt"
    (tmp_path / "old").mkdir()
    before = dict.fromkeys(names, "trained") | {"script.py": OPENING + text}
    for name, content in before.items():
        (tmp_path / name).write_text(content)
    done = cli("plan", "--sites", 2, "--steps", 100, "--json", "script.py", cwd=tmp_path)
    assert done.returncode == 0 and json.loads(done.stdout)["steps"] == 100, done.stderr
    assert {str(f.relative_to(tmp_path)): f.read_text() for f in tmp_path.rglob("*") if f.name != "old"} == before
