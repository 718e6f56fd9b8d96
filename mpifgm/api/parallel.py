"""Models that PyTorch's own DDP or FSDP has wrapped: which can be a site's, and what is inside them."""

from torch import distributed, nn

from mpifgm.config import RunConfig
from mpifgm.errors import Refusal
from mpifgm.learning.shards import ShardReplica
from mpifgm.learning.tensors import Tensors
from mpifgm.runtime.site.crew.group import Crew

_WRAPPERS = ("DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule")


def unwrapped(model: nn.Module, crew: Crew | None) -> nn.Module:
    """Refuses a wrapper that reaches beyond the site."""
    for module in model.modules():
        name = next((cls.__name__ for cls in type(module).__mro__ if cls.__name__ in _WRAPPERS), None)
        ranks = distributed.get_world_size(getattr(module, "process_group", None)) if name else 1
        if ranks > (crew.size if crew else 1):
            raise Refusal(
                f"The model is wrapped in {name} across several sites, whose replicas would go apart. Make those ranks "
                f"one site with mpifgm.init(ranks_per_site={ranks}), in place of init_process_group; or do not wrap it."
            )
        if name == "FullyShardedDataParallel" and ranks > 1:
            raise Refusal("FullyShardedDataParallel hides the parameters. Use torch.distributed.fsdp.fully_shard.")
    inner = getattr(model, "_orig_mod", model)
    return inner.module if crew and isinstance(inner, nn.parallel.DistributedDataParallel) else model


def own_shard(tensors: Tensors, crew: Crew, config: RunConfig) -> ShardReplica:
    protocol = config.protocol
    if protocol.name not in ("fgm", "gm", "periodic") or ":" in getattr(protocol, "safe_function", ""):
        raise Refusal("A sharded model runs under fgm, gm or periodic, with a built-in safe function. Choose one.")
    if config.sync.budget is not None:
        raise Refusal("sync.budget cannot foresee the messages of a sharded model. Remove it, or use DDP.")
    return ShardReplica(tensors, crew.size, is_first=not crew.rank, monitors=protocol.name != "periodic")
