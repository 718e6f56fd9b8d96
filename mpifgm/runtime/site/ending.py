"""A site's last orders: show what may differ between the sites, save the model, and say farewell."""

import numpy as np

from mpifgm.compression.segments import common_segments, digest
from mpifgm.learning.base import anchor_digest
from mpifgm.learning.storage import MODEL_FILE, model_bytes, write_model
from mpifgm.messages import COORDINATOR
from mpifgm.records.files import replacing
from mpifgm.runtime import messages as m
from mpifgm.runtime.site.node import SiteNode
from mpifgm.runtime.site.reporting import Reporter
from mpifgm.runtime.site.workload import Workload


class Ending:
    def __init__(self, node: SiteNode, workload: Workload, reporter: Reporter) -> None:
        self._node, self._workload, self._reporter = node, workload, reporter
        self.finish: m.Finish | None = None

    def compare(self) -> None:
        seconds, replica = self._reporter.seconds(), self._workload.replica
        replica.adopt(final_values := self._workload.final_values())
        segments = sorted((replica.unshared() & set(common_segments(replica.layout))) | final_values.keys())
        arrays = zip(segments, replica.anchor_arrays(segments), strict=True)
        digests = {index: (digest([array])[:8], array.size) for index, array in arrays}
        self._node.send(COORDINATOR, m.Digests(digests, seconds))

    def adopt(self) -> None:
        replica = self._workload.replica
        replica.settle()
        self._node.send(COORDINATOR, m.Adopted(anchor_digest(replica), replica.tensors.unregistered()))

    def save_model(self, shares_folder: bool) -> None:
        replica = self._workload.replica
        untrained = replica.unshared() & self._workload.untouched()
        tensors = replica.for_the_file(untrained)
        if shares_folder:
            with replacing(self._workload.out / MODEL_FILE) as draft:
                write_model(tensors, draft)
        file = None if shares_folder else np.frombuffer(model_bytes(tensors), np.uint8)  # msgpack ends at 4 GiB
        self._node.send(COORDINATOR, m.ModelSaved(file))

    def say_farewell(self, finish: m.Finish) -> None:
        node, workload = self._node, self._workload
        node.phase.move("close")
        scored = workload.score_held_out() if workload.score_held_out and finish.status == "finished" else None
        self._reporter.progress()
        node.fall_quiet()
        node.send(COORDINATOR, m.Farewell(tuple(scored[0]), scored[1].packed()) if scored else m.Farewell((), ()))
        self.finish = finish
        node.phase.move("end")
        node.close(finish.status, finish.reason)

    def depart(self, reason: str) -> None:
        """A site that dialled in leaves a run that goes on."""
        node = self._node
        self._reporter.progress()
        node.fall_quiet()
        node.send(COORDINATOR, m.Leaving(f"has left on {reason}", means_to_return=True))
        self.finish = m.Finish("interrupted", reason)
        node.phase.move("depart")
        node.close("interrupted", reason)
