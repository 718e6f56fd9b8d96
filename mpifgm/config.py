"""A run's config: read from TOML or a preset, changed by overrides, checked, and written back whole."""

import contextlib
import copy
import difflib
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomli_w
from pydantic import Field, SerializeAsAny, ValidationError, model_validator

from mpifgm.compression.segments import Rules
from mpifgm.data.config import BYTE_TOKENS, DataConfig
from mpifgm.errors import Refusal
from mpifgm.learning.config import ModelConfig, OptimizerConfig
from mpifgm.migrations.metadata import FORMAT, REMOVED, free_to_differ, upgraded_config
from mpifgm.protocols import PROTOCOLS
from mpifgm.protocols.base import Definition, ProtocolConfig
from mpifgm.protocols.consensus import NAMED_GRAPHS
from mpifgm.settings import EXTERNAL, AnyCase, Count, Natural, Positive, Section, flatten
from mpifgm.sync.config import SyncConfig

DEFAULT_BATCHES = 2000
MOST_SITES = 4096
_DEEPEST = 20  # tables or lists, one inside another
PRESETS = resources.files("mpifgm") / "presets"

# Keys that name a file, or a function that may be in one.
_FILE_KEYS = ("data.path", "data.test_path", "data.public_path", "model.init", "protocol.graph")
PATH_KEYS = (*_FILE_KEYS, "data.tokenizer", "data.name", "model.name", "model.loss", "protocol.safe_function")
_OF_THE_MACHINES = ("device", "threads", "site_timeout", "sync.grace", "sync.link")
MAY_CHANGE = (*_OF_THE_MACHINES, "stop.", "checkpoint.", "save", "tensorboard", "sync.saving")

_IN_PLACE_OF_A_SAVING = ("codec", "density", "bits", "low_rank", "momentum", "outer_lr", "budget", "link")

Table = dict[str, Any]


class NetworkConfig(Section):
    delay: Natural = 0


class StopConfig(Section):
    batches: Count | None = None
    accuracy: Annotated[float, Field(gt=0, le=1)] | None = None
    seconds: Positive | None = None


class CheckpointConfig(Section):
    every: Annotated[float, Field(ge=0)] = 300.0


class EvaluationConfig(Section):
    every: Natural | None = None
    shared_prequential: bool = False
    alone: bool | None = None


class PrivacyConfig(Section):
    epsilon: Positive | None = None
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    clip: Positive = 1.0

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.epsilon is None and (self.delta, self.clip) != (1e-5, 1.0):
            raise ValueError("privacy.delta and privacy.clip do nothing without privacy.epsilon; set that too")
        return self


class RunConfig(Section):
    format: Literal[4] = 4
    seed: Natural = 0
    device: Annotated[Literal["auto", "cpu", "cuda"], AnyCase] = "auto"
    threads: Count | None = None
    ranks_per_site: Annotated[Literal["host"], AnyCase] | Annotated[Count, Field(le=4096)] = 1
    timing: Annotated[Literal["free", "lockstep", "serial"], AnyCase] = "free"
    site_timeout: Positive = 600.0
    fault_tolerance: bool = False
    save: Annotated[Literal["all", "trained"], AnyCase] = "all"
    tensorboard: bool = False
    local: list[str] = []
    statistics: list[str] = []
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    protocol: SerializeAsAny[ProtocolConfig] = PROTOCOLS["fgm"].config()  # type: ignore[call-arg]
    sync: SyncConfig = SyncConfig()
    network: NetworkConfig = NetworkConfig()
    stop: StopConfig = StopConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    privacy: PrivacyConfig = PrivacyConfig()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if conflict := next(_conflicts(self), None):
            raise ValueError(conflict)
        return self

    @property
    def is_for_a_script(self) -> bool:
        return EXTERNAL in (self.model.name, self.data.name)

    @property
    def sites_may_differ(self) -> bool:
        return self.is_for_a_script or self.data.per_site or self.data.partition != "iid"

    @property
    def may_go_by_length(self) -> bool:
        """Whether the protocol's rounds have a length of their own, so that they can do without monitoring."""
        return self.protocol.name == "fgm" and vars(self.protocol)["threshold"] == "auto" and not self.rebalances

    @property
    def rebalances(self) -> bool:
        return getattr(self.protocol, "rebalance", "off") != "off"

    @property
    def needs_the_model(self) -> bool:
        """Whether the protocol reads the weights at rank 0, and not only the drifts."""
        return self.protocol.name == "async" or ":" in getattr(self.protocol, "safe_function", "")

    @property
    def rules(self) -> Rules:
        return Rules(self.local, self.statistics)

    @property
    def sites_score(self) -> bool:
        """Whether the sites score the shared model, each on its own held-out data or on the common one."""
        return self.data.holds_out_at_the_sites or bool(self.local or self.evaluation.alone)

    @property
    def trains_alone(self) -> bool:
        is_usual = self.data.name == "table" and self.data.holds_out_at_the_sites and self.model.name != "elm"
        return is_usual if self.evaluation.alone is None else self.evaluation.alone

    @property
    def calibrates(self) -> bool:
        """Whether each site fits the final model's probabilities to its own rows."""
        data, has_logits = self.data, self.model.is_network and not self.model.loss
        return data.calibrate and data.name == "table" and data.per_site and data.drift == "none" and has_logits

    @property
    def can_validate(self) -> bool:
        return self.definition.has_rounds and not self.model.grows

    @property
    def definition(self) -> Definition:
        # Summed statistics have no partial averages, and DMS without them is plain GM.
        return PROTOCOLS["gm" if self.protocol.name == "dms" and self.model.sums_exactly else self.protocol.name]

    def check(self, sites: int) -> None:
        """Refuse what cannot run on this many sites."""
        if sites > MOST_SITES:
            raise Refusal(f"A run may have {MOST_SITES:,} sites, not {sites:,}. Use fewer, each of several ranks.")
        self.data.shares(sites)
        self.protocol.check(sites, self.seed)

    def table(self) -> Table:
        return self.model_dump(exclude_none=True)

    def toml(self) -> str:
        return tomli_w.dumps(self.table())

    def with_keys(self, keys: Mapping[str, Any]) -> "RunConfig":
        changes = {key: _comparable(value) for key, value in keys.items() if value is not None}
        return validate(_assigned(self.table(), changes))

    def settled(self, earlier: Table | None = None) -> "RunConfig":
        """A drift comes where an earlier start of this run had it, or else half-way, unless the config says when."""
        if self.data.drift == "none" or self.data.drift_at:
            return self
        drift_at = earlier and earlier["data"].get("drift_at")
        return self.with_keys({"data.drift_at": drift_at or max(1, (self.stop.batches or 0) // 2)})


def _conflicts(config: RunConfig) -> Iterator[str]:
    data, model, sync = config.data, config.model, config.sync
    name, epsilon = config.protocol.name, config.privacy.epsilon
    elm, has_a_budget = model.name == "elm", sync.budget is not None
    if config.network.delay and config.timing != "lockstep":
        yield 'network.delay counts ticks, so it needs timing = "lockstep"'
    if elm and name not in ("fgm", "dms", "gm", "periodic"):
        yield "an ELM runs under fgm, dms, gm or periodic; change protocol.name"
    if elm and sync.asks_for_lossy:
        yield "lossy sync settings would break an ELM's K; remove sync.bits, low_rank, momentum and outer_lr"
    if model.sums_exactly and (config.rebalances or ":" in getattr(config.protocol, "safe_function", "")):
        yield 'model.merge = "exact" has its own safe function and cannot rebalance; remove those protocol keys'
    if not elm and data.drift in ("virtual", "hybrid"):
        yield f'data.drift = "{data.drift}" adds features, which only model.name = "elm" can take'
    if data.drift != "none" and not (data.drift_at or config.stop.batches):
        yield "data.drift needs data.drift_at or stop.batches"
    if has_a_budget and not (config.stop.batches or config.is_for_a_script):
        yield "sync.budget needs a run of known length; set stop.batches"
    if (config.local or config.evaluation.alone) and data.per_site and not data.holds_out_at_the_sites:
        yield "local and evaluation.alone need held-out data at the sites; remove data.test_path, or put {site} in it"
    if config.local and not model.is_network:
        yield "local is for networks; remove it"
    if config.evaluation.alone and (elm or config.is_for_a_script):
        yield "evaluation.alone is not for an ELM or a script; remove it"
    if epsilon and config.is_for_a_script:
        yield "privacy.epsilon is not for a loop of your own; use Opacus there, as examples/private_loop.py does"
    if epsilon and not (model.is_network and config.stop.batches):
        yield "privacy.epsilon needs a network, and stop.batches to share the budget over"
    if epsilon and (data.drift != "none" or data.warmup):
        yield "privacy.epsilon cannot be kept under data.drift or data.warmup; remove them"
    if has_a_budget and not config.definition.cheap_sync:
        yield f"sync.budget cannot steer {name}; use fgm, gm, fda or periodic"
    if has_a_budget and elm and (model.grow_at or data.drift not in ("none", "relabel")):
        yield "sync.budget cannot foresee the messages of a model that grows; remove it"
    if config.stop.accuracy and config.evaluation.every == 0:
        yield "stop.accuracy needs evaluations; set evaluation.every above 0"
    if sync.asks_for_sparse and config.rebalances:
        yield 'the sparse codec cannot rebalance; set protocol.rebalance = "off"'
    if model.name == "gpt" and data.name != "text":
        yield 'model.name = "gpt" learns from text; set data.name = "text"'
    if data.name == "text" and model.name != "gpt" and ":" not in model.name:
        yield 'text needs model.name = "gpt", or a function of your own'
    if config.ranks_per_site != 1 and not model.is_network:
        yield f'model.name = "{model.name}" has no gradients for a site\'s ranks to share; remove ranks_per_site'
    if sync.quorum < 1 and config.timing != "free":
        yield 'sync.quorum goes by the clock, so it needs timing = "free"'
    if sync.quorum < 1 and (config.rebalances or not config.definition.cheap_sync):
        yield "sync.quorum is for fgm, gm, fda and periodic, without rebalancing; remove it"
    if data.validation and not config.can_validate:
        yield f"data.validation needs rounds that all sites share, which {name} lacks; remove it"
    if data.validation and data.drift != "none":
        yield "data.validation would keep a model from before data.drift; remove it"
    if data.class_weights != "none" and (model.loss or not model.is_network):
        yield "data.class_weights is for a network's own cross-entropy; remove it, or model.loss"
    if config.fault_tolerance and name == "consensus":
        yield "consensus cannot go on without a site; set fault_tolerance = false"


def preset_names() -> list[str]:
    return sorted(entry.name.removesuffix(".toml") for entry in PRESETS.iterdir())


def load(source: str, overrides: Iterable[str] = ()) -> RunConfig:
    table = overridden(read(source), dict(map(parse_override, overrides)))
    if not table.get("stop"):
        table["stop"] = {"batches": DEFAULT_BATCHES}
    config = validate(table)
    if config.is_for_a_script:
        raise Refusal(f"{source} comes from a script that calls mpifgm.join. Run that script again instead.")
    return config


def read(source: str) -> Table:
    path = Path(source)
    if source in preset_names() and not path.is_file():
        return tomllib.loads((PRESETS / f"{source}.toml").read_text())
    try:
        table = _parsed(path.read_text("utf-8-sig"), source)
    except OSError as error:
        presets = ", ".join(preset_names())
        raise Refusal(f"Cannot read {source} ({error.strerror}). Name a TOML file or a preset: {presets}.") from error
    except UnicodeError as error:
        raise Refusal(f"{source} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise Refusal(f"{source} is not valid TOML: {error}. Text needs straight quotes; decimals, a point.") from error
    paths = {key: _anchored(key, value, path.parent) for key, value in flatten(table) if key in PATH_KEYS}
    return _assigned(table, paths)


def parse_override(text: str) -> tuple[str, Any]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not key or key.count(".") > _DEEPEST:
        raise Refusal(f"{text[:200]!r} is not an override. Write KEY=VALUE, such as protocol.name=dms.")
    parsed: Any = value
    with contextlib.suppress(ValueError):
        parsed = float(value)  # takes ".5", which TOML does not
    with contextlib.suppress(tomllib.TOMLDecodeError):
        parsed = _parsed(f"v = {value.lower() if value in ('True', 'False') else value}", key)["v"]
    if key in PATH_KEYS:
        return key, _anchored(key, parsed if isinstance(parsed, str) else value, Path.cwd())
    return key, parsed


def overridden(table: Table, changes: Mapping[str, Any]) -> Table:
    """A change of protocol drops the keys that the new one lacks, and a change of optimiser its arguments.

    Another way of saying how much to send takes the place of `sync.saving`.
    """
    table = copy.deepcopy(table)
    if isinstance(table.get("sync"), dict) and any(f"sync.{key}" in changes for key in _IN_PLACE_OF_A_SAVING):
        table["sync"].pop("saving", None)
    if "protocol.name" in changes and isinstance(table.get("protocol"), dict):
        known = protocol_keys(changes["protocol.name"])
        table["protocol"] = {key: value for key, value in table["protocol"].items() if key in known}
    optimizer = table.get("optimizer")
    if isinstance(optimizer, dict):
        name = str(optimizer.get("name", "adam")).lower()
        if str(changes.get("optimizer.name", name)).lower() != name:
            optimizer.pop("args", None)
    return _assigned(table, changes)


def protocol_keys(name: Any) -> set[str]:
    return set(_definition(name).config.model_fields)


def validate(table: Table) -> RunConfig:
    if isinstance(table.get("format"), int) and table["format"] > FORMAT:
        raise Refusal(f"This config has format {table['format']}, from a newer mpifgm. Upgrade to read it.")
    table = upgraded_config(table)
    section = table.get("protocol", {})
    if not isinstance(section, dict):
        raise Refusal(f"protocol is a table, not a value. Write protocol.name={section}.")
    name = str(section.get("name", "fgm")).strip().lower()
    config_class = _definition(name).config
    try:
        protocol = config_class.model_validate(section | {"name": name})
    except ValidationError as error:
        raise Refusal(_explain(error, ("protocol",), config_class)) from None
    try:
        return RunConfig.model_validate(table | {"protocol": protocol})
    except ValidationError as error:
        raise Refusal(_explain(error, (), config_class)) from None


def for_a_script(table: Table) -> RunConfig:
    """A script has its own model and data, so of those tables only two keys count."""
    kept = {key: value for key, value in flatten(table) if key in ("data.rates", "model.init")}
    return validate(_assigned(table | {"model": {"name": EXTERNAL}, "data": {"name": EXTERNAL}}, kept))


def forbidden_change(earlier: Table, now: Table) -> str | None:
    """The first difference that makes two configs different runs. A key added since has its default in both."""
    old, new = dict(flatten(validate(earlier).table())), dict(flatten(now))
    may_change = MAY_CHANGE + free_to_differ(earlier)
    for key in {**old, **new}:
        before, after = (_comparable(side.get(key)) for side in (old, new))
        other_sites = key == "data.rates" and type(before) is type(after) is list and len(before) != len(after)
        if before != after and not other_sites and not key.startswith(may_change):
            return f"{key} = {before!r}, not {after!r}"
    return None


def _parsed(text: str, source: str) -> Table:
    with contextlib.suppress(RecursionError):
        level: list[Any] = [table := tomllib.loads(text)]
        for _ in range(_DEEPEST):
            level = [v for x in level if isinstance(x, dict | list) for v in (x.values() if isinstance(x, dict) else x)]
        if not level:
            return table
    raise Refusal(f"{source} has tables or lists nested more than {_DEEPEST} deep. No key needs that; flatten them.")


def _comparable(value: Any) -> Any:
    return [_comparable(item) for item in value] if isinstance(value, list | tuple) else value


def _definition(name: Any) -> Definition:
    try:
        return PROTOCOLS[str(name).strip().lower()]
    except KeyError:
        raise Refusal(f"protocol.name should be one of {', '.join(PROTOCOLS)}, not {name!r}.") from None


def _assigned(table: Table, changes: Mapping[str, Any]) -> Table:
    for key, value in changes.items():
        *parents, last = key.split(".")
        place = table
        for parent in parents:
            place = place.setdefault(parent, {})
            if not isinstance(place, dict):
                raise Refusal(f"{key} cannot be set, because {parent} is not a table. Set {parent} itself.")
        place[last] = value
    return table


def _anchored(key: str, value: Any, base: Path) -> Any:
    """`value`, with the file that it names made absolute."""
    if not isinstance(value, str):
        return value
    file, colon, function = value.rpartition(":")
    if colon and file.endswith(".py"):
        return f"{(base / Path(file).expanduser()).resolve()}:{function}"
    if key == "protocol.graph" and value.strip().lower() in NAMED_GRAPHS:
        return value.strip().lower()
    if key == "data.tokenizer":
        return BYTE_TOKENS if value.strip().lower() == BYTE_TOKENS else str((base / Path(value).expanduser()).resolve())
    is_function = colon and function.isidentifier() and key in ("data.test_path", "data.public_path")
    if key in _FILE_KEYS and not is_function:
        return str((base / Path(value).expanduser()).resolve())
    return value


def _explain(error: ValidationError, prefix: tuple[str, ...], protocol: type[ProtocolConfig]) -> str:
    valid = [f"protocol.{key}" for key in protocol.model_fields]
    valid += [key for key, _ in flatten(_blank(RunConfig)) if not key.startswith("protocol.")]
    first = error.errors()[0]
    path = [str(part) for part in (*prefix, *first["loc"])]
    key = next((key for size in (2, 1) if (key := ".".join(path[:size])) in valid), ".".join(path))
    if first["type"] == "extra_forbidden":
        key = next(flatten({key: first["input"]}), (key, None))[0]
        if key in REMOVED:
            return f"{key} is no longer a config key. Remove it; CHANGELOG.md says what happens in its place."
        owners = [name for name in PROTOCOLS if prefix and path[-1] in protocol_keys(name)]
        if owners:
            return f"{key} belongs to {', '.join(owners)}, not to {protocol.model_fields['name'].default}. Remove it."
        same_name = [known for known in valid if known.split(".")[-1] == key.split(".")[-1].lower()]
        nearest = difflib.get_close_matches(key.lower(), same_name or valid, 1, 0)[0]
        return f"{key} is not a config key. Did you mean {nearest}?"
    if first["type"] == "model_type":
        return (
            f"{key} is a table, not a value. Set one of its keys, such as {min(k for k in valid if k.startswith(key))}."
        )
    if key not in valid:  # a rule about several keys, which names them itself
        return first["msg"].removeprefix("Value error, ") + "."
    depth = key.count(".") + 1 - len(prefix)
    reasons = [other["msg"] for other in error.errors() if other["loc"][:depth] == first["loc"][:depth]]
    wanted = [r.removeprefix("Value error, ").removeprefix("Input ").removeprefix("should be ") for r in reasons]
    return f"{key} should be {' or '.join(dict.fromkeys(wanted))}, not {first['input']!r}."


def _blank(section: type[Section]) -> Table:
    return {
        name: _blank(type(field.default)) if isinstance(field.default, Section) else None
        for name, field in section.model_fields.items()
    }
