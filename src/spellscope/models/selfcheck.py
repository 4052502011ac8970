"""Each engine against whole sequences through the model's own `forward`."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from spellscope.errors import SpellscopeError, Unsupported
from spellscope.models.devices import is_out_of_memory
from spellscope.models.edits import Zeroing, add_causal_copies
from spellscope.models.engines import ENGINES, Engine
from spellscope.models.float32 import enforce_float32
from spellscope.models.hooks import setting
from spellscope.models.model import Model
from spellscope.models.passes import Pass, require_finite
from spellscope.models.products import split_product
from spellscope.models.replay import Replay
from spellscope.text.alignment import Line

_TOLERANCE = 5e-3
# Pythia's attention scores are so large that float32 rounding alone moves its weights by 0.3%.
_LOOSER = {"attention weights": 2e-2}
_SCALE = 0.25
_MIXTURE_TRIES = 6
_ORACLE: Engine = "plain uncached"

Seen = dict[str, Tensor]


@torch.no_grad()
@enforce_float32()
def self_check(model: Model, prefix: tuple[int, ...], line: Line, neurons: bool) -> None:
    """Leave `model` on the fastest engine that measures `line` rightly, or raise `Unsupported`.

    With `neurons`, ablation and attribution must be right too. A fixed engine is never changed.
    """
    if neurons:
        _ = model.anatomy.sites  # a model without neurons is refused for its own reason
        if model.products == "split bfloat16":
            _check_split_products(model)
    # Rounding can settle a router's tie another way, and that moves all that follows. So a
    # mixture gets more tries, with the prefix turned so that no tie comes again.
    turns = range(_MIXTURE_TRIES if model.anatomy.mixtures else 1)
    trials = [_Trial(model, prefix[turn:] + prefix[:turn], line, neurons) for turn in turns]
    slower = () if model.engine_is_fixed else ENGINES[ENGINES.index(model.engine) + 1 :]
    for engine in (model.engine, *slower):
        with model.in_float32():  # bfloat16 rounding could hide a real fault
            faults = (trial.fault(engine) for trial in trials)
            if not (fault := next(faults)) or not all(faults):
                model.engine = engine
                return
        model.faults[engine] = fault
    kind = model.anatomy.kind
    raise Unsupported(f"{kind} failed the self-check on the {engine} engine: {fault}.")


def _check_split_products(model: Model) -> None:
    """This device's kernel on a real weight, as the forward and the backward pass call it."""
    weight = model.network.get_output_embeddings().weight[:1024]
    for matrix in (weight, weight.T):
        inputs = torch.arange(16.0 * matrix.shape[1], device=matrix.device).sin().view(16, -1)
        exact = inputs.double() @ matrix.double().T
        if (
            not (error := float((split_product(inputs, matrix) - exact).norm() / exact.norm()))
            < 1e-4
        ):
            raise SpellscopeError(
                f"Split bfloat16 products are off by {error:.2g} here. Set `dtype: float32`."
            )


@torch.no_grad()
def rounding_shift(model: Model, tokens: list[int]) -> float:
    """The share of next-token probability that the model's dtype moves, compared with float32.

    The engine has not been checked yet, so one that cannot run gives way to the next. If none
    runs in this dtype, the answer is 1.
    """

    def probabilities() -> Tensor:
        return _all_logits(model.runner(tuple(tokens[:1])).after([tokens[1:]])).float().softmax(-1)

    def shift(engine: Engine) -> float:
        with setting([model], "engine", engine):
            narrow = probabilities()
            with model.in_float32():
                return float((probabilities() - narrow).abs().sum(-1).mean() / 2)

    for engine in ENGINES[ENGINES.index(model.engine) :]:
        with _caught([]):
            return shift(engine)
    return 1.0


@contextmanager
def _caught(errors: list[Exception]) -> Iterator[None]:
    """Unknown model code can fail in any way. Running out of memory says nothing about it."""
    try:
        yield
    except Exception as error:
        ours = isinstance(error, SpellscopeError) and not isinstance(error, Unsupported)
        if ours or is_out_of_memory(error):
            raise
        errors.append(error)


def _all_logits(step: Pass, copies: int = 1) -> Tensor:
    """[rows, tokens, vocabulary]"""
    shape = copies * len(step.tokens), step.tokens.shape[1]
    places = torch.cartesian_prod(*map(torch.arange, shape)).to(step.model.device)
    return step.logits(*places.T).unflatten(0, shape)


def _fault(seen: Seen, expected: Seen) -> str | None:
    for what, ours in seen.items():
        theirs = expected[what].double()
        if ours.shape != theirs.shape:
            return f"its {what} have another shape than a plain forward pass gives"
        error = (ours.to(theirs) - theirs).norm(dim=-1) / (theirs.norm(dim=-1) + 1e-300)
        if not (worst := float(error.max())) < _LOOSER.get(what, _TOLERANCE):
            return f"its {what} differ from a plain forward pass by {worst:.2g}"
    return None


class _Trial:
    """Every kind of pass that the measurements make, on one line and a donor for it."""

    def __init__(self, model: Model, prefix: tuple[int, ...], line: Line, neurons: bool) -> None:
        self.model, self.prefix, self.line, self.neurons = model, prefix, line, neurons
        # Any token will do for a donor, and a short line is repeated to leave room for decoding.
        tokens = line.tokens * (1 + (len(line.tokens) < 5))
        donor = next(token for token in reversed((*tokens, *prefix)) if token != tokens[0])
        self.rows = [tokens, (donor, *tokens[1:])]
        self.middle = model.depth // 2 + 1
        self._expected: Seen = {}

    def fault(self, engine: Engine) -> str | None:
        errors: list[Exception] = []
        with _caught(errors):
            expected = self._expect()
            with setting([self.model], "engine", engine):
                if fault := _fault(self._identities(), expected):
                    return fault
                return None if engine == _ORACLE else _fault(self._readings(), expected)
        return f"it raised {errors[0]!r}"

    def _expect(self) -> Seen:
        if not self._expected:
            model, anatomy = self.model, self.model.anatomy
            tokens = model.tensor([self.prefix + row for row in self.rows])
            with model.running(), anatomy.own_code():
                logits = model.network(input_ids=tokens, use_cache=False).logits
            logits = require_finite(logits[:, len(self.prefix) :], "logits").to(model.device)
            with setting([model], "engine", _ORACLE):
                self._expected = self._readings() | {
                    "logits": logits,
                    "logits with the neurons exposed": logits,
                    "last layer's lens logits": logits[0],
                    "logits with the word swapped from the first layer": logits.flip(0),
                    "logits with the word hidden from the first layer": torch.ones(1, 1),
                    "decoded logits": logits[1, -3:],
                }
        return self._expected

    def _identities(self) -> Seen:
        """What must equal the model's untouched logits, whichever the engine."""
        model, runner = self.model, self.model.runner(self.prefix)
        step, states = runner.after(self.rows), dict[int, Tensor]()
        step.on_output = lambda layer, hidden: states.update({layer: hidden[0].clone()})
        copies = self._copies(1)
        add_causal_copies(step, copies, model.tensor([1, 0]))
        logits = _all_logits(step, 1 + len(copies))
        seen = {
            "logits": logits[:2],
            "last layer's lens logits": model.read_out(states[model.depth]),
            "logits with the word swapped from the first layer": logits[-2:],
            "decoded logits": self._decoded(),
        }
        if len(copies) > 1:  # hidden, the two words must leave the same logits after them
            apart = (logits[2, 1:] - logits[3, 1:]).norm(dim=-1) / logits[2, 1:].norm(dim=-1)
            seen["logits with the word hidden from the first layer"] = 1 + apart.max().view(1, 1)
        if self.neurons:
            step = runner.after(self.rows)
            step.on_neurons = lambda *_: None
            seen["logits with the neurons exposed"] = _all_logits(step)
        return seen

    def _copies(self, layer: int) -> list[tuple[str, int]]:
        return [("block", layer)] * self.model.anatomy.attention_only + [("swap", layer)]

    def _decoded(self) -> Tensor:
        """The donor's last logits, a token at a time, after a draft with a token to take back."""
        writer, donor = self.model.runner(self.prefix).writer(), self.rows[1]
        writer.begin([self.rows[0], (*donor[:-3], donor[0])]).through(self.model.depth)
        # The other row goes one step, and is then left behind.
        steps = [([0, 1], [self.rows[0], donor[:-2]]), ([1], [donor[:-1]]), ([0], [donor])]
        logits = []
        for keep, rows in steps:
            step, reached = writer.advance(keep, rows)
            logits.append(step.logits(*self.model.tensor(reached[-1:]).T))
        return torch.cat(logits)

    def _readings(self) -> Seen:
        """What only another engine can confirm."""
        model, runner = self.model, self.model.runner(self.prefix)
        step, states, weights = runner.after(self.rows), list[Tensor](), list[Tensor]()
        copies = self._copies(self.middle) + [("swap", model.depth)]
        add_causal_copies(step, copies, model.tensor([1, 0]))
        block = step.on_scores

        def weigh(layer: int, scores: Tensor) -> None:
            weights.append(scores[0].softmax(-1).flatten().to(model.device))
            if block:
                block(layer, scores)

        step.on_scores = weigh
        step.on_output = lambda _, hidden: states.append(hidden[0].to(model.device, copy=True))
        logits = _all_logits(step, 1 + len(copies))
        seen = {"hidden states": torch.stack(states), "causal tests": logits[2:]}
        if weights:
            seen["attention weights"] = torch.nn.utils.rnn.pad_sequence(weights, batch_first=True)
        if self.neurons:
            every_third = torch.arange(model.anatomy.neurons, device=model.device) % 3 == 0
            sets = every_third & (torch.arange(model.depth, device=model.device) % 8 == 0)[:, None]
            step = runner.after(self.rows[:1])
            Zeroing(sets[None], model.anatomy.units).apply(step, *model.tensor([[0], [1]]))
            seen |= {"ablated logits": _all_logits(step), "attributions": self._attributions()}
        return seen

    def _attributions(self) -> Tensor:
        """Of a late and an early query, with rows that join at several layers."""
        queries = [(self.line, n) for n in (max(self.line.slots), min(self.line.slots))]
        request = [0, 0, 0, 1], [1, self.middle, self.model.depth, 1], [1, _SCALE, _SCALE, _SCALE]
        replay = Replay(self.model, self.prefix, queries)
        # Not the letter: where a model is sure of it, the gradient is mostly rounding noise.
        replay.targets[:, 0] = self.line.tokens[1]
        return replay.evaluate(*map(torch.tensor, request))[0]
