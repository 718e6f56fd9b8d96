"""The exceptions that mpifgm raises."""


class Refusal(Exception):
    """Bad config, data or launch, found before training. The text names the cause and the remedy."""


class RunError(Exception):
    """A run that had started cannot go on."""


class ProtocolError(RunError):
    """A message arrived that the receiver's state does not allow."""
