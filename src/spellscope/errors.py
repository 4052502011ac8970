"""Faults that the user can mend. They are shown as a message, without a traceback."""


class SpellscopeError(Exception):
    """Bad input, or a result that must not be trusted."""


class Unsupported(SpellscopeError):
    """A model that cannot be measured correctly."""
