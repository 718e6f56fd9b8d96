"""A site's last orders: show what may differ between the sites, save the model, and say farewell."""

import numpy as np

from mpifgm.compression.segments import digest
from mpifgm.learning.storage import MODEL_FILE, model_bytes, write_model
from mpifgm.messages import COORDINATOR
from mpifgm.records.files import replacing
from mpifgm.runtime import messages as m
from mpifgm.runtime.site.node import SiteNode
from mpifgm.runtime.site.reporting import Reporter
from mpifgm.runtime.site.trainee import Trainee


class Ending:
    def __init__(self, node: SiteNode, trainee: Trainee, reporter: Reporter, shares_folder: bool) -> None:
        self._node, self._trainee, self._reporter, self.shares_folder = node, trainee, reporter, shares_folder
        self.finish: m.Finish | None = None

    def compare(self) -> None:
        seconds, replica = self._reporter.seconds(), self._trainee.replica
        replica.adopt(self._trainee.last_word)
        segments = sorted(replica.unshared() | self._trainee.last_word.keys())
        digests = {i: digest([array])[:8] for i, array in zip(segments, replica.anchor_arrays(segments), strict=True)}
        self._node.send(COORDINATOR, m.Marks(digests, seconds))

    def adopt(self) -> None:
        replica = self._trainee.replica
        replica.settle()
        self._node.send(COORDINATOR, m.Adopted(replica.digest(), replica.strangers()))

    def save_model(self) -> None:
        replica = self._trainee.replica
        untrained = replica.unshared() & self._trainee.untouched()
        tensors = replica.for_the_file(untrained)
        if self.shares_folder:
            with replacing(self._trainee.out / MODEL_FILE) as draft:
                write_model(tensors, draft)
        file = None if self.shares_folder else np.frombuffer(model_bytes(tensors), np.uint8)  # msgpack ends at 4 GiB
        self._node.send(COORDINATOR, m.ModelSaved(file))

    def say_farewell(self, finish: m.Finish) -> None:
        node, trainee = self._node, self._trainee
        node.phase.move("close")
        scored = trainee.score_held_out() if trainee.score_held_out and finish.status == "finished" else None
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
        node.send(COORDINATOR, m.Leaving(f"has left on {reason}"))
        self.finish = m.Finish("interrupted", reason)
        node.phase.move("depart")
        node.close("interrupted", reason)
