"""`[kafka]`: the broker, and how to reach it."""

from typing import Literal

from pydantic import SecretStr

from warptape.settings.values import FilePath, Section


class KafkaSection(Section):
    address: str | None = None
    security_protocol: Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] = "PLAINTEXT"
    ca_file: FilePath | None = None
    password: SecretStr | None = None
