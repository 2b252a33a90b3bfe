"""What has gone wrong since Kafka last worked."""

import logging


class Outage:
    """Logs each fault once. A restarting broker goes back and forth between several."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._logged: set[str] = set()
        self.fault: str | None = None
        """The latest."""

    def note(self, fault: str, remark: str = "") -> None:
        if fault not in self._logged:
            self._log.warning("%s%s", fault, remark)
            self._logged.add(fault)
        self.fault = fault

    def end(self) -> None:
        self._logged.clear()
        self.fault = None
