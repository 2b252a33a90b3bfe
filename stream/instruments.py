"""Names of instruments, and the dense slots that index their state."""

INSTRUMENTS_MAX = 100_000
NAME_BYTES_MAX = 64
NO_SLOT = -1
FIRST_FEED = ""
"""The id of a journal's first or only feed."""
CALENDAR_MARK = "@"
"""In a feed's id, before the code of a calendar that is not the features' own."""


def names_for(symbol: str, venue: str | None) -> tuple[str, str]:
    """What a formula or a setting may call an instrument, with the more exact name first."""
    return f"{symbol}@{venue}", symbol


class Instruments:
    """Gives each (symbol, venue) a slot, in order of first sight.

    One thread adds names. Any thread may read the name of a slot that it has been handed.
    """

    def __init__(self, limit: int = INSTRUMENTS_MAX) -> None:
        self.limit = limit
        self.are_simulated = False
        """Their prices are a simulator's. The source says so before its first event, and sinks mark rows."""
        self.names: list[tuple[str, str | None]] = []
        self._slots: dict[tuple[str, str | None], int] = {}
        self.feeds: dict[int, str] = {}
        """By slot, the live feed that first named it."""
        self._views: dict[str, FeedInstruments] = {}

    def __len__(self) -> int:
        return len(self.names)

    def slot(self, symbol: str, venue: str | None = None) -> int:
        """The instrument's slot, or NO_SLOT if it is new and the limit has been reached."""
        name = (symbol, venue)
        if name not in self._slots:
            if len(self.names) >= self.limit:
                return NO_SLOT
            self.names.append(name)
            self._slots[name] = len(self.names) - 1
        return self._slots[name]

    def of_feed(self, feed: str) -> "FeedInstruments":
        if feed not in self._views:
            self._views[feed] = FeedInstruments(self, feed)
        return self._views[feed]


class FeedInstruments(Instruments):
    """The same slots, for one feed's decoder. An instrument's rows can come from only one feed."""

    def __init__(self, whole: Instruments, feed: str) -> None:
        super().__init__(whole.limit)
        self._whole, self._feed, self.names = whole, feed, whole.names
        self.own = Instruments(whole.limit)
        """Just this feed's, for their names."""

    def slot(self, symbol: str, venue: str | None = None) -> int:
        """It is NO_SLOT for another feed's instrument too."""
        slot = self._whole.slot(symbol, venue)
        if slot == NO_SLOT or self._whole.feeds.setdefault(slot, self._feed) != self._feed:
            return NO_SLOT
        self.own.slot(symbol, venue)
        return slot
