"""`[state]`: the journal and checkpoints."""

from warptape.settings.values import FilePath, Section


class StateSection(Section):
    folder: FilePath | None = None
