"""`[kafka]`: the broker, and how to reach it."""

from typing import TYPE_CHECKING

from pydantic import SecretStr

from warptape.settings.values import Section

if TYPE_CHECKING:
    from warptape.connectors.kafka import KafkaSettings


class KafkaSection(Section):
    address: str | None = None
    password: SecretStr | None = None

    def connection(self) -> "KafkaSettings":
        from warptape.connectors.kafka import KafkaSettings

        values = self.model_dump(exclude_none=True)
        if self.password:
            values["password"] = self.password.get_secret_value()
        return KafkaSettings(**values)
