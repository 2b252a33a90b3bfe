"""What has gone wrong since a broker or a disk last worked."""

import logging


class Outage:
    """Logs each fault once. A restarting broker goes back and forth between several."""

    def __init__(self, log: logging.Logger, recovery: str, fault_level: int = logging.WARNING) -> None:
        self._log, self._recovery, self._fault_level = log, recovery, fault_level
        self._logged: set[str] = set()
        self.fault: str | None = None
        """The latest."""

    def note(self, fault: str, remark: str = "", kind: str = "") -> None:
        """Faults of one `kind` count as the same, however they are worded."""
        if (key := kind or fault) not in self._logged:
            self._log.log(self._fault_level, "%s%s", fault, remark)
            self._logged.add(key)
        self.fault = fault

    def end(self) -> None:
        if self.fault:
            self._log.warning("%s", self._recovery)
            self._logged.clear()
            self.fault = None
