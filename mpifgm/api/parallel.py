"""Models that PyTorch's own DDP or FSDP has wrapped: which can be a site's, and what is inside them."""

from torch import distributed, nn

from mpifgm.config import RunConfig
from mpifgm.errors import Refusal
from mpifgm.runtime.site.group.collectives import SiteGroup
from mpifgm.sync.shards import ShardReplica
from mpifgm.tensors.module import Tensors

DEEPSPEED = "DeepSpeed keeps master weights, which would undo each round. Use FSDP2 (fully_shard) in its place."
_WRAPPERS = ("DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule")


def unwrapped(model: nn.Module, site_group: SiteGroup | None) -> nn.Module:
    """Refuses a wrapper that reaches beyond the site."""
    for module in model.modules():
        if any(cls.__name__ == "DeepSpeedEngine" for cls in type(module).__mro__):
            raise Refusal(DEEPSPEED)
        name = next((cls.__name__ for cls in type(module).__mro__ if cls.__name__ in _WRAPPERS), None)
        ranks = distributed.get_world_size(getattr(module, "process_group", None)) if name else 1
        if ranks > (site_group.size if site_group else 1):
            raise Refusal(
                f"The model is wrapped in {name} across several sites, whose replicas would go apart. Make those ranks "
                f"one site with mpifgm.init(ranks_per_site={ranks}), in place of init_process_group; or do not wrap it."
            )
        if name == "FullyShardedDataParallel" and ranks > 1:
            raise Refusal("FullyShardedDataParallel hides the parameters. Use torch.distributed.fsdp.fully_shard.")
    inner = getattr(model, "_orig_mod", model)
    return inner.module if site_group and isinstance(inner, nn.parallel.DistributedDataParallel) else model


def own_shard(tensors: Tensors, site_group: SiteGroup, config: RunConfig) -> ShardReplica:
    protocol = config.protocol
    if protocol.name not in ("fgm", "gm", "periodic") or ":" in getattr(protocol, "safe_function", ""):
        raise Refusal("A sharded model runs under fgm, gm or periodic, with a built-in safe function. Choose one.")
    if config.sync.budget is not None:
        raise Refusal("sync.budget cannot foresee the messages of a sharded model. Remove it, or use DDP.")
    return ShardReplica(tensors, site_group.size, is_first=not site_group.rank, monitors=protocol.name != "periodic")
