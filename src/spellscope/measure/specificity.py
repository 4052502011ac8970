"""An ablation with all that it takes to tell whether it harms spelling in particular."""

from collections.abc import Mapping
from itertools import islice

import numpy as np
import pandas as pd

from spellscope.config import AblationSettings
from spellscope.measure import ablation
from spellscope.measure.activations import typical_activations
from spellscope.models.model import Model
from spellscope.text.alignment import Prompt
from spellscope.text.items import Words
from spellscope.text.ordinary_text import ORDINARY_TEXTS

_MAX_TEXT_TOKENS = 128


def ablation_trials(
    model: Model,
    prompt: Prompt,
    means: Mapping[int, np.ndarray],  # each position's mean attribution [layers, neurons]
    attributed: Words,
    words: Words,
    settings: AblationSettings,
    seed: int,
) -> pd.DataFrame:
    """`ablate`'s rows by `ablated_position`, `neurons`, `size` and `seed`, with `text_losses`.

    The paper's sets get all the words. The others get the first few, which are marked `in_curve`.
    """
    units, typical = model.anatomy.units, typical_activations(model, prompt, attributed)
    most, papers, zeroed, averaged = settings.neurons, {}, {}, {}
    for n, mean in means.items():
        top = ablation.top_neurons(mean, most, units)
        papers[0, "none", 0, 0], papers[n, "top", most, 0] = np.zeros_like(top), top
        for size in (size for size in settings.sizes if size < most):
            zeroed[n, "top", size, 0] = ablation.top_neurons(mean, size, units)
        for draw in range(settings.control_seeds):
            papers[n, "random", most, draw] = ablation.matched_neurons(top, [seed, n, draw], units)
        zeroed[n, "as active", most, 0] = ablation.size_matched_neurons(top, typical.size, units)
        averaged[n, "top to mean", most, 0] = top

    limit = min(
        _MAX_TEXT_TOKENS, getattr(model.anatomy.config, "max_position_embeddings", 0) or 999
    )
    texts = [settings.text] if isinstance(settings.text, str) else settings.text or ORDINARY_TEXTS
    text_tokens = [prompt.tokenizer.encode(text)[:limit] for text in texts]
    tables = []
    few = dict(islice(words.items(), settings.curve_words))
    trials = (papers, words, None), (zeroed, few, None), (averaged, few, typical.mean)
    for sets, some, values in trials:
        spelled = ablation.ablate(model, prompt, some, [*sets.values()], values)
        losses = ablation.compute_text_losses(model, text_tokens, [*sets.values()], values)
        for (at, kind, size, draw), table, loss in zip(sets, spelled, losses, strict=True):
            own = table.assign(neurons=kind, seed=draw, size=size, text_losses=[loss] * len(table))
            own["in_curve"] = np.arange(len(own)) < len(few)
            tables += [own.assign(ablated_position=n) for n in means if at in (0, n)]
    return pd.concat(tables)
