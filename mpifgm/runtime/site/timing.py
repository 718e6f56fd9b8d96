"""Who decides when a site trains and takes its mail: the site itself, or rank 0. See `coordinator/timing.py`."""

from mpifgm.runtime.phases import SitePhase


class OwnTurns:
    """The free timing. The site trains whenever it is able to, and takes its mail as that comes."""

    goes_by_the_clock = True
    steps_when_ready = True  # A step takes effect as soon as it has come, and not only when the site must have it.

    def has_turn(self, phase: SitePhase, is_able: bool) -> bool:
        return phase is SitePhase.TRAINING and is_able

    def may_act(self, phase: SitePhase, is_able: bool) -> bool:
        return phase is not SitePhase.ENDED

    def takes_mail(self, phase: SitePhase, expects_some: bool) -> bool:
        return phase not in (SitePhase.PAUSED, SitePhase.DONE_PAUSED)


class JobTurns(OwnTurns):
    """Under `mpifgm launch`. A site leaves its mail until it needs it, which is after the same batch at every site."""

    goes_by_the_clock = steps_when_ready = False

    def takes_mail(self, phase: SitePhase, expects_some: bool) -> bool:
        return expects_some and super().takes_mail(phase, expects_some)


class DealtTurns:
    """A deterministic timing. Rank 0 names each batch and each message in a `Turn`, and the clock decides nothing."""

    goes_by_the_clock = steps_when_ready = False

    def has_turn(self, phase: SitePhase, is_able: bool) -> bool:
        return phase is SitePhase.GRANTED

    def may_act(self, phase: SitePhase, is_able: bool) -> bool:
        if phase is SitePhase.AWAY:
            return not is_able  # Anything more would depend on when the loop comes back.
        return phase not in (SitePhase.GRANTED, SitePhase.ENDED)

    def takes_mail(self, phase: SitePhase, expects_some: bool) -> bool:
        return False
