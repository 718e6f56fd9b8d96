"""A site's last orders: show what may differ between the sites, save the model, and say farewell."""

import numpy as np
import torch
from safetensors.torch import load as load_model_bytes

from mpifgm.compression.segments import checksum, common_segments, digest, local_segments
from mpifgm.errors import ProtocolError
from mpifgm.learning.storage import MODEL_FILE, model_bytes, site_model_file, write_model
from mpifgm.messages import COORDINATOR, Message
from mpifgm.records import files
from mpifgm.records.files import CONFIG_FILE, last_about, write_whole
from mpifgm.runtime import messages as m
from mpifgm.runtime.site.node import SiteNode
from mpifgm.runtime.site.reporting import Reporter
from mpifgm.runtime.site.workload import Workload


class Closing:
    def __init__(self, node: SiteNode, workload: Workload, reporter: Reporter) -> None:
        self._node, self._workload, self._reporter = node, workload, reporter
        self.finish: m.Finish | None = None

    def compare(self) -> None:
        seconds, replica = self._reporter.seconds(), self._workload.replica
        replica.adopt(final_values := self._workload.final_values())
        segments = sorted((replica.unshared() & set(common_segments(replica.layout))) | final_values.keys())
        arrays = zip(segments, replica.anchor_arrays(segments), strict=True)
        digests = {index: (checksum(array), array.size) for index, array in arrays}
        self._node.send(COORDINATOR, m.Digests(digests, seconds))

    def adopt(self) -> None:
        workload, replica = self._workload, self._workload.replica
        replica.reset_to_anchor()
        hooks, workload.last_hooks = workload.last_hooks, None
        workload.final_values = hooks or dict
        validation = workload.assessor.validate() if workload.assessor else None
        digests = digest(replica.anchor_arrays(common_segments(replica.layout))), replica.tensors.unregistered()
        self._node.send(COORDINATOR, m.Adopted(*digests, validation, has_hooks=bool(hooks)))

    def take_gained(self, buffers: dict[str, np.ndarray]) -> None:
        """Only a script's own model gains any."""
        if not self._workload.own_loop:
            raise ProtocolError("rank 0 sends buffers that this model cannot have")
        self._node.tell_followers("gained", buffers)
        self._workload.replica.tensors.write_gained_buffers(buffers)

    def score(self, batches: int) -> None:
        assessor = self._workload.assessor
        self._node.send(COORDINATOR, assessor.score_the_end(batches) if assessor else m.Scored(None, (), {}, None))

    def save_model(self) -> None:
        """This is the run's own file, so it lacks the tensors that stay at the sites."""
        tensors = self._workload.replica.for_the_file(self._untrained() | self._local())
        if shares_folder := self._node.shares_folder:
            write_model(tensors, self._workload.out / MODEL_FILE)
        file = None if shares_folder else np.frombuffer(model_bytes(tensors), np.uint8)  # msgpack's bytes end at 4 GiB.
        self._node.send(COORDINATOR, m.ModelSaved(file))

    def say_farewell(self, finish: m.Finish) -> None:
        node, workload = self._node, self._workload
        node.phase.move("close")
        has_own_model = self._local() or (workload.assessor and workload.assessor.calibrates_on)
        if finish.status == "finished" and (has_own_model or node.has_own_folder):
            file = workload.out / (site_model_file(node.rank) if node.shares_folder else MODEL_FILE)
            write_model(workload.replica.for_the_file(self._untrained()), file, **_notes(workload))
            if not node.shares_folder:
                describe_the_run(node, workload, finish)
        self._end("end", m.Farewell(), finish)

    def depart(self, reason: str) -> None:
        """A site that dialled in leaves a run that goes on."""
        self._end("depart", m.Leaving(f"has left on {reason}", means_to_return=True), m.Finish("interrupted", reason))

    def _end(self, move: str, last_words: Message, finish: m.Finish) -> None:
        self._reporter.progress()
        self._node.fall_quiet()
        self._node.send(COORDINATOR, last_words)
        self.finish = finish
        self._reporter.close()
        self._node.phase.move(move)
        self._node.close(finish.status, finish.reason)

    def _untrained(self) -> set[int]:
        replica = self._workload.replica
        return (replica.unshared() & replica.tensors.still_as(self._workload.frozen)) - set(replica.tensors.buffers)

    def _local(self) -> set[int]:
        return local_segments(self._workload.replica.layout)


def _notes(workload: Workload, weights: dict[str, torch.Tensor] | None = None) -> dict[str, str]:
    if not (workload.schema and workload.assessor):
        return {}
    return {"schema": workload.schema} | workload.assessor.notes_for_the_file(weights)


def take_the_final_model(node: SiteNode, workload: Workload, final: m.FinalModel) -> None:
    """The run finished while this site was away. Its local tensors are as its own checkpoint has them."""
    rank_0 = last_about(workload.out, COORDINATOR)
    if not node.has_own_folder or (rank_0 and "seen_from" not in rank_0):  # The folder is the coordinator's own.
        return
    shared, own = load_model_bytes(final.file.tobytes()), workload.replica.for_the_file()
    workload.out.mkdir(parents=True, exist_ok=True)
    write_model(own | shared, workload.out / MODEL_FILE, **_notes(workload, shared))
    describe_the_run(node, workload, final.finish)


def describe_the_run(node: SiteNode, workload: Workload, finish: m.Finish) -> None:
    """Adds what `predict`, `summary` and `report` need, beside the model, to a site's own folder."""
    write_whole(workload.out / CONFIG_FILE, node.config.toml())
    if finish.excerpt:
        about = finish.about | {"config": node.config.table(), "served": True, "seen_from": node.rank}
        own = {
            "by_site": node.log.rows("by_site").tolist() if node.log and node.gate.is_private else [],
            "messages": [(node.rank, not sent, *rest) for _, sent, *rest in node.wire.rows()],
        }
        files.write_excerpt(workload.out, finish.excerpt, about, own, finish.reason)
