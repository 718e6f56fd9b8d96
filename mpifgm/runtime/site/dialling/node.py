"""The end of the wire at a site that dials in."""

import time
from pathlib import Path
from typing import Any, TypeVar

from mpifgm.errors import INTERRUPTED, Refusal, RunError
from mpifgm.messages import COORDINATOR, Message
from mpifgm.privacy.ledger import marker_of
from mpifgm.records import requests
from mpifgm.records import status as status_file
from mpifgm.runtime import messages as m
from mpifgm.runtime import signals
from mpifgm.runtime.node import Ended, Work
from mpifgm.runtime.site.group.collectives import SiteGroup
from mpifgm.runtime.site.node import SiteNode
from mpifgm.transport.base import Transport
from mpifgm.transport.wire import Anew

M = TypeVar("M", bound=Message)


class DiallingNode(SiteNode):
    """If the coordinator forgets it, it introduces itself again, and passes over the answers that it has had."""

    stands_alone = True

    def __init__(self, transport: Transport, run: str, site_group: SiteGroup | None = None) -> None:
        super().__init__(transport, site_group=site_group)
        self.about["run"] = run
        self.forgotten = False  # and yet to enter again
        self.halted: BaseException | None = None  # It is raised between two batches, once the site has been saved.
        self.leaving: str | None = None
        self.may_return = True  # A site of `mpifgm launch` cannot, as its script is one job with the others.
        self.is_to_export = False
        self._shown_at = 0.0
        self._introduction: list[Message] = []
        self._answers: dict[type, Message] = {}

    @property
    def shows_progress(self) -> bool:
        return self.may_return

    def own_file(self, out: Path, name: str) -> Path:
        return out / f"{name}.json"

    def privacy_marker(self) -> Path | None:
        return None if self.simulated else marker_of(self.about["run"], self.rank)

    def keep_record_in(self, out: Path) -> None:
        self.gate.keep_record_in(self.own_file(out, "disclosed"))

    def gpu_to_tell(self) -> str:
        return ""

    def keep_alive(self) -> None:
        super().keep_alive()
        with self.wire.lock:
            folder = self.folder if not (self.shares_folder or self.quiet) else None
            if folder and time.monotonic() - self._shown_at > status_file.SECONDS:
                self._shown_at = time.monotonic()
                status_file.write(folder, self._status())
                self.is_to_export = requests.is_asked(folder, requests.EXPORT)
                if requests.is_asked(folder, requests.STOP):
                    requests.answer(folder, requests.STOP)
                    signals.received = signals.BY_REQUEST

    def close(self, status: str, reason: str) -> None:
        try:
            super().close(status, reason)
        finally:
            if self.folder and not self.shares_folder:
                status_file.remove(self.folder)

    def _status(self) -> dict[str, Any]:
        site = {"site": self.rank, "name": None, "state": self.phase.now.name.lower(), "batches": self.batches}
        doing = f"the coordinator was last heard {self.silence(COORDINATOR):.0f} s ago"
        return self.shown | {
            "doing": doing,
            "sites": [site | self.shown | {"silent_seconds": 0}],
            "saves": self.may_return,
        }

    def introduce(self, message: m.Arrival | m.Offer | m.Ready) -> None:
        self._introduction.append(message)
        super().introduce(message)

    def expect(self, *kinds: type[M]) -> Work[M]:
        self.take_in()
        while not self.orders:
            if signals.received:
                raise Ended(INTERRUPTED, f"stopped by {signals.received} while waiting for the coordinator")
            yield False
            self.take_in()
        order = yield from super().expect(*kinds)
        if isinstance(order, m.Placement | m.Agreement):
            self._answers[type(order)] = order
        return order

    def take_in(self) -> None:
        try:
            if not self.halted:
                super().take_in()
        except (Ended, Refusal, RunError) as error:
            if not (self.may_return and self.phase.allows("depart")):
                raise
            self.halted = error

    def request_end(self, reason: str, interrupt: bool = False) -> None:
        if interrupt and self.may_return:
            self.leaving = reason
        else:
            super().request_end(reason, interrupt)

    def react(self, sender: int, message: Message) -> None:
        if isinstance(message, Anew) and not self.may_return:
            raise RunError("the coordinator has started again. Start the script again at every site.")
        if isinstance(message, Anew):
            self.forgotten, self._request = True, None
            self.orders.clear()
            self.mail.clear()
            for said in self._introduction:
                self.send(COORDINATOR, said)
        elif type(message) not in self._answers:
            super().react(sender, message)
        elif isinstance(message, m.Agreement) and message != self._answers[m.Agreement]:
            raise RunError("the coordinator has started afresh, and reads the data otherwise. Start this site again.")
