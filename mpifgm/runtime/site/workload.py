"""What a site trains, as the command line or a user's loop hands it to the runtime."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mpifgm.compression.segments import State, common_segments
from mpifgm.errors import ProtocolError
from mpifgm.learning.elm import SumReplica
from mpifgm.records.checkpoints import Checkpoints, Saveable
from mpifgm.runtime.growth import SiteAdditions, SiteElm
from mpifgm.runtime.messages import Restoring
from mpifgm.runtime.site.assessing import Assessor
from mpifgm.runtime.site.group.replicas import Sharded
from mpifgm.sync.replica import TensorReplica

SiteModel = TensorReplica | SumReplica | Sharded


@dataclass
class Workload:
    out: Path
    replica: SiteModel
    objects: Mapping[str, Saveable]  # whatever else a checkpoint must hold
    examples: int = 1
    growth: SiteAdditions | SiteElm | None = None
    assessor: Assessor | None = None
    schema: str | None = None
    total_steps: int = 0
    own_loop: bool = False  # then site 1 gives rank 0 the config and the folder
    restoring: Restoring = Restoring.CHECKPOINT
    checkpoints: Checkpoints | None = None  # These are given by whoever has had to read them already.
    frozen: dict[int, bytes] = field(default_factory=dict)  # The file leaves out what still has these digests.
    # These replace the shared model's at the end, such as weights that the loop loaded as its last act.
    final_values: Callable[[], State] = dict
    # A framework's last hooks run on the final model. It returns the weights that they leave.
    last_hooks: Callable[[], State] | None = None

    def common(self, segments: Sequence[int]) -> State:
        """The shared model's values, for rank 0."""
        if not set(segments) <= set(common_segments(self.replica.layout)):
            raise ProtocolError("rank 0 asks for a tensor that is to stay at the site")
        return dict(zip(segments, self.replica.anchor_arrays(segments), strict=True))
