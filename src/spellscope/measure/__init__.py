"""The measurements: a model and prompts in, tables and tensors out."""

# transformers takes seconds to import, and training probes needs none of it.
__lazy_modules__ = [
    "spellscope.measure.ablation",
    "spellscope.measure.attention",
    "spellscope.measure.attribution",
    "spellscope.measure.causal",
    "spellscope.measure.heads",
    "spellscope.measure.lens",
    "spellscope.measure.probes",
    "spellscope.measure.spelling",
    "spellscope.measure.states",
]

from spellscope.measure.ablation import ablate
from spellscope.measure.attention import attention_to_word
from spellscope.measure.attribution import attribute
from spellscope.measure.causal import intervene
from spellscope.measure.heads import estimate_effects, knock_out
from spellscope.measure.lens import logit_lens
from spellscope.measure.probes import Prober
from spellscope.measure.spelling import spell
from spellscope.measure.states import hidden_states

__all__ = [
    "Prober",
    "ablate",
    "attention_to_word",
    "attribute",
    "estimate_effects",
    "hidden_states",
    "intervene",
    "knock_out",
    "logit_lens",
    "spell",
]
