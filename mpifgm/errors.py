"""The exceptions that mpifgm raises, and the exit statuses that go with them."""

FINISHED, FAILED, REFUSED, INTERRUPTED = 0, 1, 2, 75

NOT_FINITE = "its weights are no longer finite. Lower the learning rate, or check the data."
FOLDER_MOVED = "{} has been moved or deleted while the run goes. Start it again, with its new place as --out."


class Refusal(Exception):
    """Bad config, data or launch, found before training. The text names the cause and the remedy."""

    exit_status = REFUSED


class RunError(Exception):
    """A run that had started cannot go on."""


class ProtocolError(RunError):
    """A message arrived that the receiver's state does not allow."""


class RankDied(RunError):
    """One of a site's ranks is gone, and so the site is."""


class RankFailed(RunError):
    """Another rank has failed. The text names it."""


class Stopped(RunError):
    """A signal came before training had begun."""
