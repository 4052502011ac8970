"""One word's page, built from the calls of a `Scope`."""

from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from spellscope.errors import SpellscopeError
from spellscope.report.html import render
from spellscope.store import write_text
from spellscope.text.given import Word
from spellscope.text.items import word_of

if TYPE_CHECKING:
    from spellscope.scope import Scope

_NEURONS_EACH, _MANY_NEURONS, _HEADS, _PROMOTED = 2, 30, 4, 6


@dataclass(frozen=True)
class Explanation:
    lens: pd.DataFrame
    heads: pd.DataFrame
    neurons: pd.DataFrame  # each position's top ones, with the tokens that they `promote`
    trials: pd.DataFrame  # what the model writes under each `change`
    context: dict[str, Any]

    @property
    def html(self) -> str:
        tables = {name: table for name, table in vars(self).items() if name != "context"}
        return render("word.html.j2", **tables, **self.context)

    def save(self, path: Path | str) -> None:
        write_text(Path(path), self.html)

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles out of the notebook.
        style = "width: 100%; height: 75vh; border: 0"
        return f'<iframe sandbox style="{style}" srcdoc="{escape(self.html)}"></iframe>'


def _top_neurons(
    scope: "Scope", word: Word, scores: pd.DataFrame
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Each position's top few, and the top many of the whole word."""
    scores = scores[scores.attribution > 0].sort_values("attribution", ascending=False)
    top = scores.groupby("position").head(_NEURONS_EACH).sort_values("position", kind="stable")
    values = scope.activations([word], top).set_index(["position", "layer", "neuron"]).activation
    top = top.join(values, on=values.index.names).reset_index(drop=True)
    top["promote"] = [
        list(scope.promoted(row.layer, row.neuron, _PROMOTED, row.activation).token)
        for row in top.itertuples()
    ]
    total = scores.groupby(["layer", "neuron"], as_index=False).attribution.sum()
    return top, total.nlargest(_MANY_NEURONS, "attribution")


def explain(scope: "Scope", word: Word) -> Explanation:
    model, changes = scope.model, dict[str, dict[str, Any]]({"none": {}})
    no_neurons = model.anatomy.no_neurons
    tokens = scope.tokens([word], neurons=not no_neurons)
    if len(tokens) > 1:
        raise SpellscopeError(f"{word!r} has several questions: name one.")
    neurons, excluded = pd.DataFrame(), []
    if not no_neurons:
        scores = scope.attribute(word)
        excluded = sorted(set(scores.layer[scores.attribution.isna()]))
        neurons, many = _top_neurons(scope, word, scores)
        changes["the neurons above are zeroed"] = {"neurons": neurons}
        changes[f"the word's top {len(many)} neurons are zeroed"] = {"neurons": many}
    heads = scope.heads([word], 2 * _HEADS)
    if len(heads):
        strongest = heads.nsmallest(_HEADS, "rank")
        changes[f"the word is hidden from the top {len(strongest)} heads"] = {"heads": strongest}
        changes["the word is hidden from every head"] = {"heads": heads}
    trials = [scope.spell([word], **edit).assign(change=name) for name, edit in changes.items()]

    (item,) = tokens
    context = {
        "name": scope.name,
        "word": word_of(item),
        "gold": list(scope.prompt.form.gold(item)),
        "example": scope.prompt.example(scope.prompt.lines(tokens)[0]),
        "provenance": model.provenance() | {"BOS": str(scope.prompt.bos)},
        "no_neurons": no_neurons,
        "excluded_layers": excluded,
        "depth": model.depth,
    }
    return Explanation(scope.lens([word]), heads, neurons, pd.concat(trials), context)
