"""What every component's config is built from."""

import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from mpifgm.errors import Refusal

EXTERNAL = "external"  # as a model's or data's name: they belong to a user's own loop


class Section(BaseModel):
    """A table of the config: frozen, strictly typed, with no unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _tidy(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return value.strip() if ":" in value else value.strip().lower()


# 1e6 is a natural way to write a count, and "FGM" a natural way to write a name.
Natural = Annotated[int, BeforeValidator(_whole), Field(ge=0, lt=2**62)]
Count = Annotated[int, BeforeValidator(_whole), Field(ge=1, lt=2**62)]
Positive = Annotated[float, Field(gt=0)]
AnyCase = BeforeValidator(_tidy)
Name = Annotated[str, AnyCase]


def flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def builtin_or_function(name: str, builtins: tuple[str, ...]) -> str:
    if name not in (*builtins, EXTERNAL) and ":" not in name:
        raise ValueError(f"should be {', '.join(builtins)}, module:function or file.py:function")
    return name


@functools.cache
def _run_file(path: Path) -> Any:
    # Under its own name where that is free, so that a DataLoader's workers can import it too.
    name = f"mpifgm_user_{path.stem}" if "." in path.stem or importlib.util.find_spec(path.stem) else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # as for a script, its neighbours can be imported
    spec.loader.exec_module(module)
    return module


def call_function(reference: str, key: str, offered: Mapping[str, Any], required: Mapping[str, Any]) -> Any:
    """Calls a user's function with all of `required`, and with those of `offered` that it names."""
    function = load_function(reference, key)
    signature = inspect.signature(function)
    arguments = {name: value for name, value in offered.items() if name in signature.parameters} | dict(required)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise Refusal(
            f"{key}: cannot call {reference}{signature}: {error}. It is given {', '.join(offered)} if it names them; "
            f"the rest comes from {key.partition('.')[0]}.args."
        ) from error
    return function(**arguments)


def load_function(reference: str, key: str) -> Callable[..., Any]:
    """The function that `module:function` or `file.py:function` names; `key` is for the message."""
    where, _, name = reference.rpartition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        module = _run_file(Path(where).resolve()) if where.endswith(".py") else importlib.import_module(where)
        return getattr(module, name)
    except (ImportError, AttributeError, OSError, SyntaxError, ValueError) as error:
        raise Refusal(
            f"{key}: cannot load {reference} ({error}). Name a module:function or file.py:function "
            "that exists on every host."
        ) from error
