"""The process groups of a launched script: those that it asks for, and the site's own, in which DDP works.

The collectives of a `WorldGroup` are done by the time that they return. Each rank works every result out for
itself from all ranks' bytes, in the order of the ranks, so all get the same bits.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, distributed
from torch._C._distributed_c10d import _create_work_from_future, _register_process_group
from torch.distributed import ProcessGroup, ReduceOp
from torch.distributed import distributed_c10d as c10d

from mpifgm import serial
from mpifgm.errors import Refusal, RunError
from mpifgm.runtime.site.group.collectives import backend_for

Gather = Callable[[str, bytes], list[bytes]]
Tensors = Sequence[Tensor]

_REDUCTIONS: list[tuple[Any, Callable[[Tensor, Tensor], Tensor]]] = [
    (ReduceOp.SUM, torch.add),
    (ReduceOp.AVG, torch.add),
    (ReduceOp.PRODUCT, torch.mul),
    (ReduceOp.MIN, torch.minimum),
    (ReduceOp.MAX, torch.maximum),
    (ReduceOp.BAND, torch.bitwise_and),
    (ReduceOp.BOR, torch.bitwise_or),
    (ReduceOp.BXOR, torch.bitwise_xor),
]


_Base: Any = ProcessGroup  # Its methods have overloads that torch.distributed never calls.
_new_group = c10d.new_group


class WorldGroup(_Base):
    def __init__(self, rank: int, size: int, gather: Gather, name: str) -> None:
        super().__init__(rank, size)
        self._gather, self._name = gather, name

    def getBackendName(self) -> str:
        return "mpifgm"

    def getGroupName(self) -> Any:
        return self._name

    @property
    def group_name(self) -> str:
        return self._name

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]

    def barrier(self, *options: Any, **named: Any) -> Any:
        self._gather("barrier", b"")
        return _done([])

    monitored_barrier = barrier

    def broadcast(self, tensors: Tensors, options: Any) -> Any:
        parts = self._gather("broadcast", packed(tensors) if self.rank() == options.rootRank else b"")
        return _done(write(tensors, unpacked(parts[options.rootRank], tensors)))

    def allreduce(self, tensors: Tensors, options: Any = None) -> Any:
        return _done(write(tensors, self._reduced("all_reduce", tensors, options)))

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, options: Any) -> Any:
        reduced = self._reduced("reduce", tensors, options)
        return _done(write(tensors, reduced) if self.rank() == options.rootRank else tensors)

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, options: Any = None) -> Any:
        parts = self._gather("all_gather", packed(inputs))
        for rank, part in enumerate(parts if outputs else ()):  # In a gather, only the root has outputs.
            own = [output[rank] for output in outputs]
            write(own, unpacked(part, own))
        return _done([tensor for output in outputs for tensor in output])

    gather = allgather

    def all_gather_single(self, output: Tensor, input: Tensor, options: Any = None) -> Any:
        whole = b"".join(self._gather("all_gather", packed([input])))
        is_wanted = getattr(options, "rootRank", self.rank()) == self.rank()
        return _done(write([output], unpacked(whole, [output])) if is_wanted else [])

    _allgather_base = gather_single = all_gather_single

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], options: Any) -> Any:
        whole = self._gather("scatter", packed(inputs[0]) if inputs else b"")[options.rootRank]
        return _done(write(outputs, [unpacked(whole, [outputs[0]] * self.size())[self.rank()]]))

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, options: Any = None) -> Any:
        for output, input in zip(outputs, inputs, strict=True):
            self.all_gather_single(output, input)
        return _done(outputs)

    allgather_into_tensor_coalesced = all_gather_single_coalesced

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], options: Any = None) -> Any:
        own = [self._reduced("reduce_scatter", each, options)[self.rank()] for each in inputs]
        return _done(write(outputs, own))

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, options: Any = None) -> Any:
        pieces = [whole.reshape(self.size(), *own.shape).unbind() for own, whole in zip(outputs, inputs, strict=True)]
        return self.reduce_scatter(outputs, pieces, options)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, options: Any = None) -> Any:
        return self.reduce_scatter_single_coalesced([output], [input], options)

    reduce_scatter_tensor_coalesced, _reduce_scatter_base = reduce_scatter_single_coalesced, reduce_scatter_single

    def alltoall(self, outputs: Tensors, inputs: Tensors, options: Any = None) -> Any:
        parts = self._gather("all_to_all", bytes(serial.dumps([packed([tensor]) for tensor in inputs])))
        own = b"".join(serial.loads(bytearray(part))[self.rank()] for part in parts)
        return _done(write(outputs, unpacked(own, outputs)))

    def all_to_all_single(self, output: Tensor, input: Tensor, taken: list[int], given: list[int], *_: Any) -> Any:
        size = self.size()
        self.alltoall(output.split(taken or len(output) // size), input.split(given or len(input) // size))
        return _done([output])

    alltoall_base = all_to_all_single

    def _refuse(self, *arguments: Any, **named: Any) -> NoReturn:
        raise Refusal(
            "The script passes tensors from rank to rank, as a model that is split over the ranks does. Under mpifgm "
            "launch, each rank holds a whole model in DistributedDataParallel. To split it within a site, use join."
        )

    send = recv = recv_anysource = _refuse

    def _reduced(self, operation: str, tensors: Tensors, options: Any) -> list[Tensor]:
        how = getattr(options, "reduceOp", ReduceOp.SUM if options is None else options)
        function = next((function for known, function in _REDUCTIONS if how == known), None)
        if not function:
            raise Refusal("The script reduces by an operation that mpifgm launch lacks. Use a sum, and scale it.")
        by_rank = [unpacked(part, tensors) for part in self._gather(operation, packed(tensors))]
        results = [functools.reduce(function, each) for each in zip(*by_rank, strict=True)]
        return [result / self.size() for result in results] if how == ReduceOp.AVG else results


def packed(tensors: Tensors) -> bytes:
    dense = (tensor.detach().to_dense().cpu().flatten().contiguous() for tensor in tensors)
    return b"".join(tensor.view(torch.uint8).numpy().tobytes() for tensor in dense if tensor.numel())


def unpacked(data: bytes, like: Tensors) -> list[Tensor]:
    sizes = [tensor.numel() * tensor.element_size() for tensor in like]
    if len(data) != sum(sizes):
        raise RunError("the ranks gave a collective tensors of different sizes. Give it the same shapes on every rank.")
    flat = torch.frombuffer(bytearray(data or b"\0"), dtype=torch.uint8)[: len(data)]
    return [part.clone().view(one.dtype).view(one.shape) for part, one in zip(flat.split(sizes), like, strict=True)]


@torch.no_grad()
def write(tensors: Tensors, values: Tensors) -> Tensors:
    """As torch's own collectives do, it leaves autograd's count of the writes alone."""
    for tensor, value in zip(tensors, values, strict=True):
        target = tensor if tensor.is_sparse or tensor.is_inference() else tensor.data
        with torch.inference_mode(tensor.is_inference()):
            target.copy_(value.to_sparse(tensor.sparse_dim()) if tensor.is_sparse else value)
    return tensors


def _done(result: Tensors) -> Any:
    devices = sorted({tensor.device for tensor in result if tensor.is_cuda}, key=str)
    future: torch.futures.Future[list[Tensor]] = torch.futures.Future(devices=list(devices))
    future.set_result(list(result))
    return _create_work_from_future(future)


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

    def new(self, ranks: Any = None, timeout: Any = None, backend: Any = None, *_: Any, **__: Any) -> Any:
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
