"""The process groups of a launched script: those that it asks for, and the site's own, in which DDP works."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import distributed
from torch._C._distributed_c10d import _register_process_group
from torch.distributed import distributed_c10d as c10d

from mpifgm.errors import Refusal
from mpifgm.launch.group import Gather, WorldGroup
from mpifgm.runtime.site.group.collectives import backend_for

_new_group = c10d.new_group


class Groups:
    """`sites` has the world's ranks at each site. The site's own group is the default one when this is made."""

    def __init__(self, rank: int, sites: Sequence[Sequence[int]], gather: Gather, gather_within: Gather) -> None:
        self.site, self._sites, self._rank = c10d._get_default_group(), sites, rank
        self._own = next(ranks for ranks in sites if rank in ranks)
        self._gather, self._gather_within, self.has_begun = gather, gather_within, False
        self._store, self._by_device = c10d._get_default_store(), {"cpu": self.site}
        self._names = (f"mpifgm-{number}" for number in itertools.count())
        self.world = WorldGroup(rank, sum(map(len, sites)), gather, next(self._names))
        _register_process_group(self.world.getGroupName(), self.world)
        self._know(self.site, self._own)
        c10d._update_default_pg(None)

    def begin(self, backend: str | None = None, *arguments: Any, **named: Any) -> None:
        if distributed.is_initialized():
            raise ValueError("trying to initialize the default process group twice!")
        backend = str(backend or ("nccl" if torch.cuda.is_available() else "gloo"))
        self._register(self.world, range(self.world.size()), backend)
        c10d._update_default_pg(self.world)
        self.has_begun = True

    def end(self, group: Any = None) -> None:
        """The site's own groups are still needed for the last round."""
        if group is None or group is self.world:
            c10d._update_default_pg(None)

    def new(
        self, ranks: Sequence[int] | None = None, timeout: Any = None, backend: Any = None, *_: Any, **__: Any
    ) -> Any:
        ranks = list(range(self.world.size())) if ranks is None else sorted(ranks)
        name, is_all = next(self._names), len(ranks) == self.world.size()
        if len(ranks) > 1 and not is_all and ranks not in map(list, self._sites):
            raise Refusal(
                f"The script makes a group of the ranks {ranks}. Under mpifgm launch a group has one rank, one "
                "site's ranks, or all of them. Choose --nproc-per-node to suit."
            )
        if self._rank not in ranks:
            return c10d.GroupMember.NON_GROUP_MEMBER
        gather = self._gather if is_all else self._gather_within if len(ranks) > 1 else lambda operation, part: [part]
        group = WorldGroup(ranks.index(self._rank), len(ranks), gather, name)
        _register_process_group(group.getGroupName(), group)
        self._register(group, ranks, str(backend or c10d.get_backend()))
        return group

    def spans_the_world(self, group: Any) -> bool:
        group = group or c10d._world.default_pg
        return isinstance(group, WorldGroup) and group.size() == self.world.size()

    def is_the_sites(self, group: Any) -> bool:
        return any(group is own for own in self._by_device.values())

    def choose(self, device: torch.device) -> None:
        """The site's group for a GPU is made only now, as the script must be the one to start CUDA."""
        if device.type not in self._by_device:
            store = distributed.PrefixStore(device.type, self._store)
            backend = backend_for(self._own.index(self._rank), len(self._own), device, store)
            self._by_device[device.type] = self.within_the_site(_new_group)(backend=backend)
            self._know(self._by_device[device.type], self._own)
        if device.type != "cpu":
            self.site = self._by_device[device.type]

    def close(self) -> None:
        for kind in self._by_device.keys() - {"cpu"}:
            self._by_device[kind].shutdown()

    def within_the_site(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function, with the site for its default group."""

        @functools.wraps(function)
        def within(*arguments: Any, **named: Any) -> Any:
            before = c10d._world.default_pg
            c10d._update_default_pg(self.site)
            self._know(self.site, range(len(self._own)))
            try:
                return function(*arguments, **named)
            finally:
                self._know(self.site, self._own)
                c10d._update_default_pg(before)

        return within

    def _register(self, group: WorldGroup, ranks: Sequence[int], backend: str) -> None:
        registry: Any = c10d._world
        registry.pg_map[group] = backend, self._store
        registry.pg_names[group], registry.pg_backend_config[group] = group.getGroupName(), backend
        registry.pg_to_tag[group] = f"ptd:{group.getGroupName()}"
        self._know(group, ranks)

    def _know(self, group: Any, ranks: Sequence[int]) -> None:
        c10d._world.pg_group_ranks[group] = {rank: number for number, rank in enumerate(ranks)}
