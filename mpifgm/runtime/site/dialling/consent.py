"""What a site takes from its coordinator's config. Files are read, and code is imported, only on its own word."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mpifgm import config as configs
from mpifgm.config import PrivacyConfig, RunConfig, Table
from mpifgm.data.config import BYTE_TOKENS, FILES, SITE_MARK, DataConfig
from mpifgm.errors import Refusal
from mpifgm.privacy.ledger import tightest
from mpifgm.runtime.node import say
from mpifgm.settings import EXTERNAL, flatten

_CODE = ("data.name", "model.name", "model.loss", "protocol.safe_function")
_ITS_OWN = ("data.", "device", "threads", "checkpoint.every", "privacy.", "model.init", *_CODE)
# The coordinator has no say in these, as they decide what leaves the site or which of its files are read.
_NOT_TAKEN = ("data.literal", "data.public_path", "model.init")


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
    return {key: value for key, value in offered.items() if key not in _NOT_TAKEN}


def for_a_script(served_config: str, own: Table) -> Table:
    offered, named = read_settings(served_config, for_a_script=True), dict(flatten(own))
    key = "protocol.safe_function"
    if ":" in str(offered.get(key)) and ":" not in str(named.get(key)):
        raise Refusal(f"The coordinator names the code {offered[key]!r}. To run it, give join that {key}.")
    if ":" in str(offered.get(key)):
        del offered[key]
    return configs.overridden(own, {key: value for key, value in offered.items() if not key.startswith("data.")})


def check_own_keys(own: Mapping[str, Any]) -> None:
    for key in own:
        if not key.startswith(_ITS_OWN) or key == "data.rates":
            raise Refusal(
                f"{key} is the coordinator's to set. A site sets its data and privacy keys, device and threads."
            )


def for_a_worker(served_config: str, own: Mapping[str, Any], site: int, sites: int) -> RunConfig:
    offered = read_settings(served_config, for_a_script=False)
    reads_files = str(offered.get("data.name")).strip().lower() in FILES
    for key, value in offered.items():
        names_code = key in _CODE and (":" in str(value) or key == "model.loss")
        if names_code and key not in own:
            raise Refusal(f"The coordinator names the code {value!r}. To run it, add {key}=YOUR_FILE.py:FUNCTION.")
        if _names_a_file(key, value, reads_files) and key not in own:
            raise Refusal(f"The coordinator's config needs {key}, which each site sets for itself. Add {key}=VALUE.")
    if "data.test_path" in own and SITE_MARK not in own["data.test_path"]:
        raise Refusal(f"A site's own data.test_path needs {SITE_MARK} in it. Without it, the coordinator's is meant.")
    whole = SITE_MARK in str(offered.pop("data.path", "")) or offered.get("data.split") is False
    offered |= {"device": "auto", "threads": None, "data.split": not whole}
    if isinstance(offered.get("data.common"), int):
        offered["data.common"] = max(offered["data.common"], DataConfig().common)
    asked, wanted = (_privacy(keys) for keys in (offered, own))
    table = configs.overridden({}, offered | dict(own))
    config = configs.validate(table | {"privacy": tightest(wanted, asked).model_dump(exclude_none=True)})
    if config.data.name == "table" and config.data.header and "data.header" not in own:
        _check_the_header(config.data, site)
    if reads_files and not config.data.per_site and sites > 1:
        say(f"training on share {site} of {sites} of {config.data.path}; data.split=false takes all of it")
    return config


def without_a_coordinator(own: Mapping[str, Any]) -> RunConfig:
    """For a dry run. Unless the site says otherwise, a file is taken for a table and a folder for images."""
    if "data.path" not in own and "data.name" not in own:
        raise Refusal("The coordinator does not answer, so the data is not known. Add data.path=YOUR_FILE.")
    name = own.get("data.name", "images" if Path(own.get("data.path", "")).is_dir() else "table")
    assumed = {
        "data.name": name,
        "data.split": False,
        "model.name": "gpt" if name == "text" else "mlp",
        "stop.batches": 1,
    }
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


def _privacy(keys: Mapping[str, Any]) -> PrivacyConfig:
    table = configs.overridden({"stop": {"batches": 1}}, {k: v for k, v in keys.items() if k.startswith("privacy.")})
    return configs.validate(table).privacy


def _names_a_file(key: str, value: Any, reads_files: bool) -> bool:
    return (
        key.startswith("data.args")
        or (key == "data.path" and reads_files)
        or (key == "data.test_path" and SITE_MARK in str(value))
        or (key == "data.tokenizer" and value != BYTE_TOKENS)
    )
