"""Where and how a language model turns a token into its characters."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spellscope.scope import Scope

__all__ = ["Scope"]
__version__ = "0.3.0"


def __getattr__(name: str) -> Any:
    # Scope brings in torch, which parsing the workflow must not wait for.
    if name == "Scope":
        from spellscope.scope import Scope

        return Scope
    raise AttributeError(name)
