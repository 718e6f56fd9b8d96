"""Whether a site's weights may be touched."""


class Absence:
    """A user's loop is *away* while it does something other than train, such as validating.

    Its weights are then neither read nor written. The site has nothing new to give, and steps wait for its return.
    """

    def __init__(self) -> None:
        self.is_away = False
        self.passed_over = 0  # These are the absences in a row in which it was asked for its drift.
        self._was_asked = False

    def leave(self) -> None:
        self.is_away = True

    def come_back(self) -> None:
        if self._was_asked:
            self.passed_over += 1
        self.is_away = self._was_asked = False

    def can_give(self) -> bool:
        """Call this when the site is asked for its drift."""
        self._was_asked = self.is_away
        if not self.is_away:
            self.passed_over = 0
        return not self.is_away
