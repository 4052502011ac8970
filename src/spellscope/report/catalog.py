"""Which figures and tables a study has. The workflow reads this, so it imports nothing heavy."""

from collections.abc import Sequence
from typing import NamedTuple

from spellscope.template import KINDS_OF_QUESTION

FIGURE_FORMATS, TABLE_FORMATS = ("pdf", "png", "csv"), ("csv", "tex")
TABLES = ["findings", "dataset", "prompts", "outputs", "headlines", "published"]
TABLES += ["steps", "mistakes", "breakdown", "comparisons", "repeats"]


class Outline(NamedTuple):
    """What one model did on one task."""

    task: str
    stages: Sequence[str]
    in_series: bool
    controls: bool
    kind: str  # of task
    # What only the results show. The workflow cannot list the figures that need one beforehand.
    found: Sequence[str] = ()

    def offers(self, need: str) -> bool:
        probes = "probes" in self.stages
        spells, answers = self.kind not in KINDS_OF_QUESTION, "spelling" in self.stages
        derived = {
            "letters": answers and spells,
            "answers": answers and not spells,
            "mistakes": answers and self.kind in ("spell", "reverse"),
            "letter probes": probes and spells,
            "letter neurons": "neurons" in self.stages and spells,
            "dataset": True,
            "controls": probes and self.controls,
            "series": self.in_series and (probes or "spelling" in self.stages),
        }
        return derived.get(need, need in (*self.stages, *self.found))


class Kind(NamedTuple):
    name: str
    needs: str
    paper: int | None  # the paper's figure number
    title: str
    caption: str


KINDS = (
    Kind(
        "spelling",
        "letters",
        2,
        "Few-shot spelling",
        "Accuracy for the entire word and for its N-th character, with 95% intervals. Solid "
        "lines score the model's own output; dashed lines give it the right letters so far.",
    ),
    Kind(
        "answers",
        "answers",
        None,
        "Answers",
        "Accuracy for all the questions and by their right answer, with 95% intervals. The dotted "
        "line is what always giving the commonest answer gets.",
    ),
    Kind(
        "mistakes",
        "mistakes",
        None,
        "What went wrong",
        "Every answer by its kind of fault, with 95% intervals. A copy, an echo, chunks and "
        "another format say little about what the model knows.",
    ),
    Kind(
        "embedding_probes",
        "letter probes",
        3,
        "What the embedding knows",
        "Cross-validated accuracy of a probe on the word's input embedding, with 95% intervals. "
        "“Settings and provenance” gives its number of words. Light lines repeat few-shot "
        "accuracy; dotted lines are the majority letter.",
    ),
    Kind(
        "layer_probes",
        "probes",
        4,
        "Probes by layer",
        "Accuracy of a probe for the N-th character on each layer's state, with 95% bands. The "
        "red line is the breakthrough, shaded over its interval, and outlined marks are each "
        "position's clear steps. Every layer has the same sample of words. At layer 0, filled "
        "marks read the word's embedding and hollow ones the query's. Dotted lines are what the "
        "letters so far, or the question, predict on their own.",
    ),
    Kind(
        "neuron_layers",
        "neurons",
        5,
        "Knowledge neurons by layer",
        "How many knowledge neurons each layer has for the N-th character. The grey line is probe "
        "accuracy averaged over N ≥ 2 (right axis), and the red line the breakthrough.",
    ),
    Kind(
        "neuron_overlaps",
        "letter neurons",
        6,
        "Neurons shared between positions",
        "Knowledge neurons that character positions have in common. Areas are not to scale.",
    ),
    Kind(
        "ablation",
        "ablation",
        7,
        "Ablating each position's top neurons",
        "Change in accuracy when the neurons with the highest mean attribution for position N "
        "are set to zero, with 95% intervals. Black marks are as many random neurons from the "
        "same layers, averaged over seeds.",
    ),
    Kind(
        "ablation_curve",
        "ablation_curve",
        None,
        "Is the ablation specific?",
        "Letter accuracy and the loss on ordinary text, with 95% intervals, when each "
        "position's top neurons are zeroed. Hollow marks set the largest set to its mean instead, "
        "or zero as many neurons that are as active, or random ones. A set that is specific to "
        "spelling lowers the accuracy and leaves the loss.",
    ),
    Kind(
        "attention",
        "attention",
        8,
        "Attention to the word",
        "Mean attention weight on the word's token, leaving out the sequence's first token, with "
        "95% intervals. The red bar is the peak and the red line the breakthrough. The grey line "
        "is probe accuracy averaged over N ≥ 2 (right axis).",
    ),
    Kind("token_lengths", "dataset", 9, "Word lengths", "Eligible tokens by number of letters."),
    Kind(
        "letter_frequencies",
        "dataset",
        10,
        "Letters by position",
        "Each letter's share of the eligible tokens at each character position.",
    ),
    Kind(
        "spelling_by_length",
        "spelling",
        11,
        "Spelling by word length",
        "Whole-word accuracy with 95% intervals. Lengths with fewer than five words are left to "
        "the CSV.",
    ),
    Kind(
        "alphabet_neurons",
        "neurons",
        13,
        "Neurons for each letter",
        "Knowledge neurons by layer when examples are pooled by the letter to be written. Letters "
        "with few examples are starred and greyed: with so few, many neurons agree by chance.",
    ),
    *(
        Kind(
            name,
            name,
            None,
            title,
            f"{what} On the left, whole answers and teacher-forced letters. On the right, the "
            "probes of all the words, scored on each group. Intervals are 95%.",
        )
        for name, title, what in (
            ("by_tokens", "By number of tokens", "Words by how many tokens they take."),
            ("by_place", "By place in the token", "Letters by where they sit in their token."),
            ("by_column", "By the word file's groups", "Words by the column `report.group_by`."),
        )
    ),
    Kind(
        "expert_routing",
        "experts",
        None,
        "Where the queries go",
        "The share of the attributed queries that each routed expert gets, by layer. The other "
        "panels split one layer by position and by the letter to be written: the layer whose "
        "choice varies most with the letter. The CSV has every layer.",
    ),
    Kind(
        "probe_controls",
        "controls",
        None,
        "What a probe must beat",
        "The last layer's probe beside its controls, with 95% intervals. A probe that only guessed "
        "from the letters so far would do no better than the prefix model.",
    ),
    Kind(
        "heads",
        "heads",
        None,
        "Heads",
        "Each head's attention to the word, and the change in the gold letters' log-probability "
        "when that head alone cannot see the word. Dots mark real knockouts. The other effects "
        "are estimated from a gradient.",
    ),
    Kind(
        "head_knockouts",
        "heads",
        None,
        "Hiding the word from the top heads",
        "Held-out words are hidden from the strongest heads together, and from as many random "
        "heads of the same layers. The effect is the change in the gold letters' log-probability, "
        "with 95% bands. A few heads can have a larger effect than all heads together.",
    ),
    Kind(
        "lens",
        "lens",
        None,
        "Logit lens",
        "How often the right letter is the top token when a layer's state goes straight to the "
        "output head, with 95% bands. The grey line is what a probe finds in the same layer, "
        "averaged over N ≥ 2.",
    ),
    Kind(
        "causal",
        "causal",
        None,
        "Hiding and swapping the word",
        "From the given layer on, attention to the word is blocked, or the word is swapped for "
        "another that starts with the same letters. "
        "Lines show how often the word's own letter, or the donor's, comes out, averaged "
        "over N ≥ 2 with 95% bands. The last point is the untouched model.",
    ),
    Kind(
        "training",
        "series",
        None,
        "Over training",
        "Whole-word accuracy and the depth of the largest gain in probe accuracy at each "
        "checkpoint, with 95% intervals. Below, the probes' accuracy by layer.",
    ),
)


def figures(outlines: Sequence[Outline]) -> list[tuple[Kind, str]]:
    """Each figure's kind and task. The dataset is drawn for the first task only."""
    tasks = list(dict.fromkeys(outline.task for outline in outlines))
    return [
        (kind, task)
        for task in tasks
        for kind in KINDS
        if any(outline.task == task and outline.offers(kind.needs) for outline in outlines)
        and (kind.needs != "dataset" or task == tasks[0])
    ]


def figure_files(kind: Kind, task: str) -> list[str]:
    return [f"figures/{kind.name}-{task}.{ending}" for ending in FIGURE_FORMATS]


def files(outlines: Sequence[Outline]) -> list[str]:
    """The page comes last, so that it is the last to be put in place."""
    return [
        *(name for figure in figures(outlines) for name in figure_files(*figure)),
        *(f"tables/{name}.{ending}" for name in TABLES for ending in TABLE_FORMATS),
        "study.json",
        "report.html",
    ]
