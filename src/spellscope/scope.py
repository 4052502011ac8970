"""The library's front door, for notebooks and scripts."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from spellscope.config import Alphabet, Device, ModelEntry, NeuronSettings, Task
from spellscope.errors import SpellscopeError
from spellscope.explain import Explanation, explain
from spellscope.measure.activations import direct_effects, neuron_activations
from spellscope.measure.attention import attention_by_head, attention_to_word
from spellscope.measure.attribution import attribute
from spellscope.measure.causal import swap
from spellscope.measure.edited import Pairs, checked_pairs, spell_edited
from spellscope.measure.lens import logit_lens
from spellscope.measure.reading import rank_heads
from spellscope.measure.states import hidden_states
from spellscope.models import hub, loading
from spellscope.models.checkpoint import check_checkpoint
from spellscope.models.model import Model
from spellscope.models.places import find_places
from spellscope.models.selfcheck import self_check
from spellscope.text.alignment import Prompt
from spellscope.text.given import Word, items_for
from spellscope.text.items import Words, as_tokens, word_of
from spellscope.text.prompt import Format
from spellscope.text.sequences import count_common_prefix
from spellscope.text.tokenizer import BosSetting, prepared
from spellscope.text.vocabulary import decode_in_place


class Scope:
    """A model and a task.

    >>> scope = Scope.load("HuggingFaceTB/SmolLM2-135M")
    >>> scope.attribute("garden", position=2).nlargest(5, "attribution")
    """

    def __init__(
        self,
        model: Model,
        tokenizer: PreTrainedTokenizerBase,
        task: Task | None = None,
        alphabet: Alphabet | str = "english",
        bos: BosSetting = "auto",
    ) -> None:
        self.model = model
        tokenizer = prepared(tokenizer, bos, model.network.config)
        self.prompt = Prompt(tokenizer, Format(task or Task(), Alphabet.model_validate(alphabet)))
        self._require_embeddings(self.prompt.prefix)
        self._checked: set[bool] = set()
        self.layers = range(1, model.depth + 1)
        self.name: str = model.network.name_or_path

    @classmethod
    def load(
        cls,
        source: str,
        task: Task | None = None,
        alphabet: Alphabet | str = "english",
        device: Device = "auto",
        **settings: Any,
    ) -> "Scope":
        """Load a Hub model or a folder. `settings` are the keys of a config's model entry."""
        settings = {k: str(v) if isinstance(v, Path) else v for k, v in settings.items()}
        entry = ModelEntry(name="model", source=str(source), **settings)
        places = find_places(entry, lambda _, place: hub.pin(place, entry.trust_remote_code))
        folders = {part: hub.cached_folder(place) for part, place in places.items()}
        # Refuse before the long download.
        check_checkpoint(places["weights"], entry, places.get("adapter"))
        loading.load_anatomy(folders["weights"], entry)
        tokenizer = loading.load_tokenizer(folders["tokenizer"], entry, folders["weights"])
        hub.fetch_weights(places["weights"])
        model = loading.load_model(
            folders["weights"], entry, tokenizer, device, adapter=folders.get("adapter")
        )
        scope = cls(model.use(entry.engine), tokenizer, task, alphabet)
        scope.name = entry.source
        return scope

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        """Every word of the alphabet that is a single token, with its id."""
        words = self.prompt.placement.vocabulary
        self._require_embeddings(words.values())
        return words

    def _require_embeddings(self, tokens: Iterable[int]) -> None:
        rows = len(self.model.network.get_input_embeddings().weight)
        if max(tokens, default=0) >= rows:
            raise SpellscopeError(
                f"The tokenizer has more tokens than the model's {rows} embeddings. Use the "
                "tokenizer that the model was trained with."
            )

    def tokens(self, words: Iterable[Word], neurons: bool = False) -> Words:
        """Each word's token id, or a tuple of several. The first use also runs the self-check."""
        form = self.prompt.form
        alone = isinstance(words, str) or (
            isinstance(words, tuple) and len(words) == 2 and not form.spells
        )
        items = items_for(form, [words] if alone else words)  # type: ignore[list-item]
        placed = self.prompt.place({word_of(item) for item in items})
        found = {}
        for item in items:
            if (own := placed.get(word_of(item))) is None:
                raise SpellscopeError(
                    f"{word_of(item)!r} shares a token with the text beside it in the template, "
                    "or has a letter that the tokenizer lacks."
                )
            self._require_embeddings(own.tokens)
            found[item] = own.tokens if len(own.tokens) > 1 else own.tokens[0]
        if neurons not in self._checked:
            self_check(self.model, self.prompt.prefix, self.prompt.longest_line(found), neurons)
            self._checked |= {False, neurons}
        return found

    def spell(
        self, words: Iterable[Word], neurons: Pairs | None = None, heads: Pairs | None = None
    ) -> pd.DataFrame:
        """`word`, `output` and `correct`; `free` and `forced` list the positions that are right.

        >>> scope.spell(["garden"], neurons=[(25, 310)], heads=[(25, 4)])

        That zeroes a (layer, neuron) pair, and hides the word from a (layer, head) pair.
        """
        tokens = self.tokens(words, neurons is not None)
        return spell_edited(self.model, self.prompt, tokens, neurons, heads)

    def lens(self, words: Iterable[Word]) -> pd.DataFrame:
        """Each letter's `probability` by `word`, `layer` and `position`, and if it is on top."""
        tokens = self.tokens(words)
        return logit_lens(self.model, self.prompt, tokens, self.layers, self._positions(tokens))

    def states(self, words: Iterable[Word], layer: int, position: int) -> Tensor:
        """[words, hidden], a row for each distinct word."""
        tokens = self.tokens(words)
        _require_within("layer", layer, 0, self.model.depth)
        self._require_position(tokens, position)
        return hidden_states(self.model, self.prompt, tokens, [layer], [position])[layer, position]

    def attention(self, words: Iterable[Word]) -> pd.DataFrame:
        """`weight` and `raw_weight` by `word` and `layer`."""
        return attention_to_word(self.model, self.prompt, self.tokens(words))

    def head_attention(self, words: Iterable[Word]) -> pd.DataFrame:
        """The same by `word`, `layer` and `head`."""
        return attention_by_head(self.model, self.prompt, self.tokens(words))

    def heads(self, words: Iterable[Word], measured: int = 16) -> pd.DataFrame:
        """Each head's mean `weight`, and the `effect` of hiding the word from it."""
        return rank_heads(self.model, self.prompt, self.tokens(words), measured)

    def activations(self, words: Iterable[Word], neurons: Pairs) -> pd.DataFrame:
        """The `activation` of (layer, neuron) pairs at each query, by `word` and `position`."""
        tokens = self.tokens(words, neurons=True)
        return neuron_activations(self.model, self.prompt, tokens, self._neurons(neurons))

    def promoted(self, layer: int, neuron: int, count: int = 10, sign: float = 1) -> pd.DataFrame:
        """The tokens whose `logit` a neuron raises most directly, when it has this `sign`."""
        (logits,) = direct_effects(self.model, self._neurons([(layer, neuron)]))
        logits = logits[: len(self.prompt.tokenizer)] * (1 if sign >= 0 else -1)
        values, ids = logits.topk(min(count, len(logits)))
        texts = decode_in_place(self.prompt.tokenizer, ids[:, None].tolist())
        return pd.DataFrame({"token": texts, "token_id": ids.numpy(), "logit": values.numpy()})

    def swap(self, word: Word, donor: Word) -> pd.DataFrame:
        """Whose letter comes out where the two first differ, if they swap from each `layer` on."""
        tokens = self.tokens([word, donor])
        if len(tokens) != 2 or len({len(as_tokens(own)) for own in tokens.values()}) > 1:
            raise SpellscopeError("A swap needs two different words with as many tokens.")
        n = 1 + count_common_prefix(*map(self.prompt.form.gold, tokens))
        if not all(self.prompt.form.has(item, n) for item in tokens):
            raise SpellscopeError("A swap needs two words whose letters or answers differ.")
        layers, (first, second) = range(1, self.model.depth + 2), tokens
        return swap(self.model, self.prompt, tokens, [(first, second, n)], layers)

    def explain(self, word: Word) -> Explanation:
        """One word's page. It shows in a notebook, and `.save(path)` writes it."""
        return explain(self, word)

    def attribute(self, word: Word, position: int | None = None, **settings: Any) -> pd.DataFrame:
        """`attribution` by `layer` and `neuron`. `settings` are `steps` and `tolerance`.

        Without a `position` it has them all, in a column of that name.
        """
        method, tokens = NeuronSettings(**settings), self.tokens([word], neurons=True)
        if len(tokens) > 1:
            raise SpellscopeError(f"{word!r} has several questions: pass (word, question).")
        if position is not None:
            self._require_position(tokens, position)
        positions = self._positions(tokens) if position is None else [position]
        found = attribute(
            self.model, self.prompt, tokens, self.layers, positions, method.steps, method.tolerance
        )
        tables = [found.table(row).assign(position=n) for row, n in enumerate(positions)]
        return pd.concat(tables, ignore_index=True) if position is None else found.table(0)

    def _neurons(self, pairs: Pairs) -> list[tuple[int, int]]:
        widths = [units.width for units in self.model.anatomy.units]
        return checked_pairs(pairs, widths, "neuron")

    def _positions(self, items: Iterable[str]) -> list[int]:
        return list(range(1, 1 + max(len(self.prompt.form.gold(item)) for item in items)))

    def _require_position(self, items: Iterable[str], position: int) -> None:
        _require_within("position", position, 1, min(len(self.prompt.form.gold(i)) for i in items))


def _require_within(name: str, value: int, low: int, high: int) -> None:
    if not low <= value <= high:
        raise SpellscopeError(f"{name} must be from {low} to {high}, not {value}.")
