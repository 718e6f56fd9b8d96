"""Lightning and Hugging Face's Trainer, themselves, under mpirun: killed half-way, and resumed in their own way."""

import json
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from support import ROOT, TESTS, mpirun, weights

import mpifgm

pytestmark = pytest.mark.slow

LIGHTNING, TRAINER = {"WARM_IMPORTS": "lightning"}, {"WARM_IMPORTS": "peft transformers.trainer"}
KILLED_IN_EPOCH_3 = """
import os, runpy, sys, lightning
lightning.LightningModule.on_train_epoch_start = lambda self: self.current_epoch == 3 and os.kill(os.getpid(), 9)
sys.argv.pop(0)
runpy.run_path(sys.argv[0])
"""


def test_lightning_resumes_stops_early_at_all_sites_together_and_writes_once(out):
    example = [ROOT / "examples/lightning_digits.py", "--out", out]
    assert mpirun(3, sys.executable, "-c", KILLED_IN_EPOCH_3, *example, environment=LIGHTNING).returncode
    done = mpirun(3, sys.executable, *example, environment=LIGHTNING)
    assert done.returncode == 0, done.stderr[-3000:]
    first, second = (json.loads(line) for line in done.stdout.splitlines() if line.startswith("{"))
    assert first == second and 3 < first["epochs"] < 100 and first["accuracy"] > 0.94
    assert len(list(out.glob("lightning/*.ckpt"))) == len(list(out.glob("lightning_logs/*"))) == 2
    run = mpifgm.Run(out)
    losses = run.table("metrics").query("name == 'val_loss' and attempt == 1").groupby("site")["value"].last()
    assert losses[1] == losses[2] == run.summary()["metrics"]["val_loss"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trainer")
    first = mpirun(3, sys.executable, TESTS / "frameworks.py", root, "first", environment=TRAINER)
    assert first.returncode and (root / "broken/trainer/checkpoint-20").exists(), first.stderr[-3000:]
    second = mpirun(3, sys.executable, TESTS / "frameworks.py", root, "second", environment=TRAINER)
    assert second.returncode == 0, second.stderr[-3000:]
    return root


@pytest.mark.parametrize("name", ["unbroken", "broken", "early"])
def test_the_trainers_sites_end_alike_and_only_the_first_writes(trained, name):
    first, second = (load_file(trained / f"{name}-{index}.safetensors") for index in range(2))
    assert all(torch.equal(first[key], second[key]) for key in first)
    assert all("lora" in key and torch.equal(value, first[key]) for key, value in weights(trained / name).items())
    assert any((trained / f"{name}-saved-by-0").iterdir()) and not list(trained.glob(f"{name}-saved-by-1/*"))


def test_a_resumed_trainer_ends_near_an_unbroken_one(trained):
    broken, unbroken = (mpifgm.Run(trained / name) for name in ("broken", "unbroken"))
    losses = unbroken.table("metrics", 1).query("name == 'eval_loss'")["value"]
    gap = broken.summary()["metrics"]["eval_loss"] - unbroken.summary()["metrics"]["eval_loss"]
    assert abs(gap) < 0.1 * (losses.iloc[0] - losses.iloc[-1]) and set(broken.table("progress")["attempt"]) == {0, 1}


@pytest.mark.parametrize("site", [0, 1])
def test_a_resumed_site_has_its_own_training_since_the_last_round(trained, site):
    before, after = (load_file(trained / f"own-{when}-{site}.safetensors") for when in ("before", "after"))
    assert before and all(torch.equal(before[name], after[name]) for name in before)


def test_a_checkpoint_that_is_not_validated_holds_the_newest_weights(trained):
    saved = load_file(trained / "unvalidated/trainer/checkpoint-10/adapter_model.safetensors")
    own = load_file(trained / "unvalidated-step-10.safetensors")
    assert saved and all(torch.equal(saved[key.replace(".default", "")], own[key]) for key in own)


def test_the_trainer_stops_early_at_all_sites_together_and_ends_with_its_best_model(trained):
    for index in range(2):
        assert safe_open(trained / f"early-{index}.safetensors", "pt").metadata()["steps"] == "30"
    best = load_file(trained / "early/trainer/checkpoint-10/adapter_model.safetensors")
    final = weights(trained / "early")
    assert len(best) == len(final) and all(torch.equal(best[key.replace(".default", "")], final[key]) for key in final)


LOGS_AT_THE_EPOCHS_END = """
import os, sys, lightning, torch
from lightning.pytorch.callbacks import EarlyStopping
from mpifgm.integrations.lightning import SiteCallback
os.environ |= {"SLURM_NTASKS": "3", "SLURM_JOB_NAME": "job", "SLURM_PROCID": "0"}
site = SiteCallback(out=sys.argv[1])

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
    def training_step(self, x):
        return self.layer(x).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)
    def on_train_epoch_end(self):
        self.log("score", -float(min(self.current_epoch, 5 * site.me.index)))

quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, accelerator="cpu")
trainer = lightning.Trainer(max_epochs=20, callbacks=[site, EarlyStopping("score", patience=2)], **quiet)
trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(4, 2)))
print(f"epochs {trainer.current_epoch}")
"""


def test_lightning_under_slurms_variables_stops_early_on_the_mean_of_what_an_epochs_end_logs(out):
    done = mpirun(3, sys.executable, "-c", LOGS_AT_THE_EPOCHS_END, out, environment=LIGHTNING)
    assert done.returncode == 0 and done.stdout.count("epochs 8") == 2, done.stdout + done.stderr[-3000:]


def test_lightning_runs_its_own_ddp_inside_a_site(out, tmp_path):
    script = (
        (ROOT / "examples/lightning_digits.py")
        .read_text()
        .replace("options.out)  #", "options.out, ranks_per_site=2)  #")
    )
    (tmp_path / "ddp.py").write_text(script.replace("max_epochs=100", "max_epochs=3, devices=2, accelerator='cpu'"))
    done = mpirun(5, sys.executable, tmp_path / "ddp.py", "--out", out, environment=LIGHTNING)
    assert done.returncode == 0, done.stderr[-3000:]
    lines = [line for line in done.stdout.splitlines() if line.startswith("{")]
    assert lines == lines[:1] * 4 and json.loads(lines[0])["accuracy"] > 0.8
    assert mpifgm.Run(out).summary()["batches"] == 2 * 3 * 19  # each rank has half of its site's 600 rows


def test_the_trainer_runs_its_own_ddp_inside_a_site(tmp_path):
    done = mpirun(5, sys.executable, TESTS / "frameworks.py", tmp_path, "pairs", environment=TRAINER)
    assert done.returncode == 0, done.stderr[-3000:]
    first, *others = (load_file(tmp_path / f"pairs-{shard}.safetensors") for shard in range(4))
    assert all(torch.equal(first[key], other[key]) for other in others for key in first)
    assert (tmp_path / "pairs/trainer/checkpoint-20").exists()


AVERAGES_ITS_WEIGHTS = """
import sys, lightning, torch
from lightning.pytorch.callbacks import EMAWeightAveraging
from mpifgm.integrations.lightning import SiteCallback
out, ranks = sys.argv[1], int(sys.argv[2])
site = SiteCallback(out=out, **{"ranks_per_site": ranks} if ranks > 1 else {})

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(64, 64)
        self.register_buffer("threshold", torch.zeros(1))
    def training_step(self, x):
        return (self.layer(x) - x).square().mean()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)
    def on_train_end(self):
        self.eval().threshold.fill_(site.me.index)
        self.own_average = self.layer.weight.detach().clone()
        if "fail" in sys.argv and not site.me.shard:
            raise KeyError("the last hook")
        self.trainer.strategy.barrier()

torch.manual_seed(0)
module, rows = Module(), torch.randn(2, 320, 64)[site.me.index]
quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, accelerator="cpu")
trainer = lightning.Trainer(max_epochs=1, devices=ranks, callbacks=[EMAWeightAveraging(decay=0.9), site], **quiet)
trainer.fit(module, torch.utils.data.DataLoader(rows, 8))
assert not module.training
torch.save((module.state_dict(), module.own_average), f"{out}/{site.me.shard}.pt")
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_lightnings_moving_average_ends_as_the_mean_of_the_sites_own_at_every_rank_and_in_the_file(out, ranks):
    done = mpirun(1 + 2 * ranks, sys.executable, "-c", AVERAGES_ITS_WEIGHTS, out, ranks, environment=LIGHTNING)
    assert done.returncode == 0, done.stderr[-3000:]
    finals, averages = zip(*(torch.load(out / f"{shard}.pt") for shard in range(2 * ranks)), strict=True)
    assert not torch.equal(averages[0], averages[-1])
    assert all(torch.equal(final[name], saved) for final in finals for name, saved in weights(out).items())
    torch.testing.assert_close(finals[0]["layer.weight"], (averages[0] + averages[-1]) / 2)


def test_masks_that_a_last_hook_makes_permanent_are_one_sites(out):
    pruning = 'lightning.pytorch.callbacks.ModelPruning("random_unstructured", amount=lambda epoch: 0.5)'
    script = AVERAGES_ITS_WEIGHTS.replace("EMAWeightAveraging(decay=0.9)", pruning)
    script = script.replace("trainer.fit(", "torch.manual_seed(site.me.index)\ntrainer.fit(")
    done = mpirun(3, sys.executable, "-c", script, out, 1, environment=LIGHTNING)
    assert done.returncode == 0, done.stderr[-3000:]
    saved = weights(out)["layer.weight"]
    assert all(torch.equal(torch.load(out / f"{shard}.pt")[0]["layer.weight"], saved) for shard in range(2))
    assert (saved == 0).float().mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_last_hook_that_fails_does_not_cost_the_run_its_model(out, ranks):
    done = mpirun(1 + 2 * ranks, sys.executable, "-c", AVERAGES_ITS_WEIGHTS, out, ranks, "fail", environment=LIGHTNING)
    assert done.returncode and "the last hook" in done.stderr
    assert weights(out)["layer.weight"].isfinite().all()
