"""What a site takes from its coordinator's config. Files are read, and code is imported, only on its own word.

Every setting from outside passes `_allowed`. A key that none of the lists below has is refused, so a new one cannot
reach a site until someone has thought about what it could make the site read, run or tell.
"""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mpifgm import config as configs
from mpifgm.config import PrivacyConfig, RunConfig, Table
from mpifgm.data.config import BYTE_TOKENS, FILES, SITE_MARK, DataConfig
from mpifgm.errors import Refusal
from mpifgm.privacy.ledger import tightest
from mpifgm.records.live import say
from mpifgm.settings import EXTERNAL, flatten

# These are taken as they come. A name that ends with a dot stands for a table whose keys are free.
TAKEN = {
    "": "format seed timing site_timeout fault_tolerance save tensorboard ranks_per_site local statistics",
    "data.": """split split_by holdout label task header decimal encoding day_first common validation class_weights
        class_weights. categorical numeric ignore image_size context vocabulary token_bits text_column batched
        batch_size augment augmented_test warmup partition alpha rates drift drift_at calibrate""",
    "model.": "hidden depth heads precision aggressiveness merge features ridge forget grow_at",
    "optimizer.": "name lr schedule warmup decay clip args.",
    "protocol.": "name threshold check_every rebalance cutoff period estimate",
    "sync.": """codec density bits low_rank residual_bits momentum outer_lr max_lag budget quorum grace saving link
        guard""",
    "network.": "delay",
    "stop.": "batches accuracy seconds",
    "checkpoint.": "every",
    "evaluation.": "every shared_prequential alone",
    "privacy.": "epsilon delta clip",
}
# These may name code or a file. Where they do, the site must give a value of its own, which then stands.
CODE = ("data.name", "model.name", "model.loss", "protocol.safe_function")
MAY_NAME_A_FILE = ("data.path", "data.test_path", "data.tokenizer", "data.args.", "model.args.")
# These are about the coordinator's own computer.
PASSED_OVER = ("data.public_path", "model.init", "device", "threads")
_ITS_OWN = ("data.", "model.args.", "device", "threads", "checkpoint.every", "privacy.", "model.init", *CODE)
_TABLES = {".csv", ".tsv", ".parquet", ".pq"}


def is_listed(key: str) -> bool:
    taken = (section + name for section, names in TAKEN.items() for name in names.split())
    listed = (*taken, *CODE, *MAY_NAME_A_FILE, *PASSED_OVER)
    return any(key == name or (name.endswith(".") and key.startswith(name)) for name in listed)


def read_settings(served_config: str, for_a_script: bool) -> dict[str, Any]:
    try:
        offered = dict(flatten(tomllib.loads(served_config)))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise Refusal("The coordinator's config cannot be read. Install the same release on both sides.") from error
    if for_a_script and "model.name" in offered:
        raise Refusal("This coordinator has a config and a model of its own. Use mpifgm connect, not a script.")
    if not for_a_script and offered.get("model.name", EXTERNAL) == EXTERNAL:
        raise Refusal("This coordinator is for scripts that call mpifgm.join. Run yours with MPIFGM_INVITE set.")
    if "consensus" in str(offered.get("protocol.name")).lower():
        raise Refusal("Sites that dial in cannot reach each other, as consensus needs. Ask for another protocol.")
    for key in offered:
        if not is_listed(key):
            raise Refusal(f"The coordinator sets {key[:80]!r}, which a site does not take. Ask for it to be removed.")
    return offered


def _allowed(offered: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    reads_files = str(own.get("data.name", offered.get("data.name"))).strip().lower() in FILES
    allowed = {}
    for key, value in offered.items():
        if key in CODE and (":" in str(value) or key == "model.loss"):
            if key not in own:
                raise Refusal(f"The coordinator names the code {value!r}. To run it, add {key}=YOUR_FILE.py:FUNCTION.")
        elif _names_a_file(key, value, reads_files):
            if key not in own:
                raise Refusal(f"The coordinator's config needs {key}, which each site sets itself. Add {key}=VALUE.")
        elif key == "data.test_path":  # The site reads none, and only learns that the coordinator has one.
            allowed[key] = "the coordinator's"
        elif key not in (*PASSED_OVER, "data.path"):
            allowed[key] = value
    return allowed


def for_a_script(served_config: str, own: Table) -> Table:
    offered, named = read_settings(served_config, for_a_script=True), dict(flatten(own))
    offered = {key: value for key, value in offered.items() if not key.startswith("data.") or key == "data.rates"}
    if ":" not in str(named.get("protocol.safe_function")):
        named.pop("protocol.safe_function", None)
    allowed = _allowed(offered, named)
    if isinstance(allowed.get("local"), list) and isinstance(named.get("local"), list):
        allowed["local"] = [*allowed["local"], *(name for name in named["local"] if name not in allowed["local"])]
    elif "local" in named:
        allowed.pop("local", None)
    return configs.overridden(own, allowed)


def check_own_keys(own: Mapping[str, Any]) -> None:
    for key in own:
        if not key.startswith(_ITS_OWN) or key == "data.rates":
            raise Refusal(
                f"{key} is the coordinator's to set. A site sets its data and privacy keys, device and threads."
            )


def for_a_worker(served_config: str, own: Mapping[str, Any], site: int, sites: int) -> RunConfig:
    offered = read_settings(served_config, for_a_script=False)
    whole = SITE_MARK in str(offered.get("data.path")) or offered.get("data.split") is False
    offered = _allowed(offered, own) | {"data.split": not whole}
    if "data.test_path" in own and SITE_MARK not in own["data.test_path"]:
        raise Refusal(f"A site's own data.test_path needs {SITE_MARK} in it. Without it, the coordinator's is meant.")
    if isinstance(common := offered.get("data.common"), int | float):
        offered["data.common"] = max(common, DataConfig().common)
    asked, wanted = (_privacy(keys) for keys in (offered, own))
    table = configs.overridden({}, offered | dict(own))
    config = configs.validate(table | {"privacy": tightest(wanted, asked).model_dump(exclude_none=True)})
    if config.data.name == "table" and config.data.header and "data.header" not in own:
        _check_the_header(config.data, site)
    if config.data.name == "text" and "data.name" not in own:
        _check_that_it_is_text(config.data, own)
    if config.data.name in FILES and not config.data.per_site and sites > 1:
        say(f"training on share {site} of {sites} of {config.data.path}; data.split=false takes all of it")
    return config


def without_a_coordinator(own: Mapping[str, Any]) -> RunConfig:
    """For a dry run. Unless the site says otherwise, a file is taken for a table and a folder for images."""
    if "data.path" not in own and "data.name" not in own:
        raise Refusal("The coordinator does not answer, so the data is not known. Add data.path=YOUR_FILE.")
    name = own.get("data.name", "images" if Path(own.get("data.path", "")).is_dir() else "table")
    model = "gpt" if name == "text" else "mlp"
    assumed = {"data.name": name, "data.split": False, "model.name": model, "stop.batches": 1}
    return configs.validate(configs.overridden({}, assumed | dict(own)))


def _check_the_header(data: DataConfig, site: int) -> None:
    """A first row that is taken for a header is sent, as the names of the columns."""
    from mpifgm.data.table.file import TableFile

    path = Path(str(data.path).replace(SITE_MARK, str(site)))
    if path.is_file() and not TableFile(path, data.model_copy(update={"header": None})).has_header:
        raise Refusal(
            f"The coordinator expects a header, but the first row of {path} looks like data, and would be sent. Add a "
            "header to the file, or add data.header=true if it has one."
        )


def _check_that_it_is_text(data: DataConfig, own: Mapping[str, Any]) -> None:
    """Only a table's reader holds back identifiers, rare words and ignored columns."""
    if own.get("data.ignore") or _TABLES.intersection(suffix.lower() for suffix in Path(str(data.path)).suffixes):
        raise Refusal(
            f"The coordinator would train on {data.path} as text, word for word, but it looks like a table. If that is "
            "meant, add data.name=text."
        )


def _privacy(keys: Mapping[str, Any]) -> PrivacyConfig:
    table = configs.overridden({"stop": {"batches": 1}}, {k: v for k, v in keys.items() if k.startswith("privacy.")})
    return configs.validate(table).privacy


def _names_a_file(key: str, value: Any, reads_files: bool) -> bool:
    return (
        key.startswith("data.args.")
        or (key.startswith("model.args.") and not isinstance(value, int | float))
        or (key == "data.path" and reads_files)
        or (key == "data.test_path" and SITE_MARK in str(value))
        or (key == "data.tokenizer" and value != BYTE_TOKENS)
    )
