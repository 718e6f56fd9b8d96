"""How a site's ranks learn that one of them has failed or died, even while they are inside a collective.

Each side of a pair waits, on a thread of its own, for the other's last word. A death closes the connection instead.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import distributed

from mpifgm.errors import FAILED, FINISHED

_LONGEST_TEXT = 1000
_ANSWER_SECONDS = 2.0


class ExitNotice(NamedTuple):
    rank: int
    exit_status: int
    text: str | None  # None if the rank has died


class Watchdog:
    def __init__(self, group: Any) -> None:
        self._group = group
        self._peers = [0] if group.rank() else range(1, group.size())
        self._threads: list[threading.Thread] = []
        self._spoken = True
        self._heard = threading.Event()
        self._bad_news: ExitNotice | None = None
        self.on_bad_news: Callable[[ExitNotice], None] = lambda word: None

    @property
    def is_held(self) -> bool:
        return not self._spoken

    def hold(self) -> None:
        """For one run."""
        if self._spoken:
            self._spoken = False
            self._threads = [threading.Thread(target=self._listen, args=[peer], daemon=True) for peer in self._peers]
            for thread in self._threads:
                thread.start()

    def bad_news(self, seconds: float | None = 0) -> ExitNotice | None:
        self._heard.wait(seconds)
        return self._bad_news

    def let_go(self, exit_status: int = FINISHED, text: str = "") -> None:
        if self._spoken:
            return
        self._spoken = True
        word = bytearray([exit_status]) + text.encode()[:_LONGEST_TEXT].ljust(_LONGEST_TEXT, b"\0")
        for peer in self._peers:
            with contextlib.suppress(RuntimeError):  # that one has died
                distributed.send(torch.frombuffer(word, dtype=torch.uint8), peer, self._group)
        for thread in set(self._threads) - {threading.current_thread()}:  # one that wakes as Python exits aborts it
            thread.join(None if exit_status == FINISHED else _ANSWER_SECONDS)

    def _listen(self, peer: int) -> None:
        frame = bytearray(1 + _LONGEST_TEXT)
        try:
            distributed.recv(torch.frombuffer(frame, dtype=torch.uint8), peer, self._group)
            word = ExitNotice(peer, frame[0], frame[1:].rstrip(b"\0").decode(errors="replace"))
        except RuntimeError:
            word = ExitNotice(peer, FAILED, None)
        if word.exit_status != FINISHED:
            self._bad_news = self._bad_news or word
            self._heard.set()
            self.on_bad_news(word)
