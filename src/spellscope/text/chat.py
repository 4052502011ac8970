"""A task's examples as turns of a tokenizer's chat template."""

import re
from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple

from jinja2 import TemplateError

from spellscope.errors import SpellscopeError
from spellscope.text.prompt import Format
from spellscope.text.sequences import count_common_prefix

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_USER, _ASSISTANT, _SYSTEM = "\ue000", "\ue001", "\ue002"  # characters that no template writes
# Text that ends in a tag such as </think>, [/THINK], <channel|> or <|end_of_thought|>.
_ENDS_WITH_CLOSING_TAG = re.compile(r"(<\|?/[^<>]+>|\[/[^]]+]|<\w+\|>|<\W?end\w*\W?>)\s*\Z", re.I)
_ENDS_WITH_THOUGHT_TAG = re.compile(r"[<\[]\|?[\w:]*(think|thought|reason)\w*\|?[>\]]\s*\Z", re.I)
_DATE = datetime(2025, 1, 1)
# Takes the place of the function that gives a template today's date. Only data can be passed in.
_FIXED_DATE = (
    "{%- macro strftime_now(pattern) -%}{{ pattern"
    + "".join(
        f" | replace('%{code}', '{_DATE:%{code}}')" for code in [*"aAbBdeHIjmMpSyYFT", "-d", "-m"]
    )
    + " }}{%- endmacro %}{{ '' }}"
)


class Frame(NamedTuple):
    """The text around the last example."""

    head: str  # all that comes before it
    turn: str = ""  # between its question and its answer
    closing: str = ""  # after its answer


class _Renderer:
    """Renders a task's demonstrations, followed by more turns."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", form: Format, as_list: bool) -> None:
        self.tokenizer = tokenizer
        self.as_list = as_list  # multimodal templates take each content as a list of parts
        self.system = form.task.system
        self.demonstrations = [text for turn in form.turns() for text in turn]

    def render(self, *last_turns: str, system: str | None = None) -> str:
        texts = [*self.demonstrations, *last_turns]
        turns = [("system", system or self.system)] if self.system is not None else []
        turns += [(("user", "assistant")[index % 2], text) for index, text in enumerate(texts)]
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if self.as_list else text}
            for role, text in turns
        ]
        return self.tokenizer.apply_chat_template(
            messages,
            tokenize=False,
            add_generation_prompt=len(last_turns) == 1,
            enable_thinking=False,
            chat_template=_FIXED_DATE + self.tokenizer.get_chat_template(),
        )


def _create_renderer(tokenizer: "PreTrainedTokenizerBase", form: Format) -> _Renderer:
    """Return a renderer for the form of content that the template takes, or raise ValueError."""
    if not tokenizer.chat_template:
        raise ValueError("the tokenizer has no chat template. Use an instruction-tuned model")
    causes = []
    for as_list in (False, True):
        renderer = _Renderer(tokenizer, form, as_list)
        try:
            prompt, answered = renderer.render(_USER), renderer.render(_USER, _ASSISTANT)
        except (TemplateError, TypeError) as error:
            causes.append(f"rejects these turns: {error}")
            continue
        if prompt.count(_USER) == 1 and _ASSISTANT in answered:
            return renderer
        causes.append("does not write the user's and the assistant's text once each")
    raise ValueError(f"the model's chat template {causes[0]}")


def _select_answer_header(generation_prompt: str, written: str) -> str:
    """Return the text between a question and its answer, or raise ValueError.

    `written` is what the template puts there in a finished conversation. It can go beyond the
    generation prompt, as gpt-oss's header does. The generation prompt can go beyond it only with
    a closed, empty thought.
    """
    extra = generation_prompt[count_common_prefix(generation_prompt, written) :].strip()
    header = generation_prompt if extra else written
    is_closed = _ENDS_WITH_CLOSING_TAG.search(header)
    if not is_closed and (extra or _ENDS_WITH_THOUGHT_TAG.search(header)):
        raise ValueError(
            f"the model's chat template ends its prompt with {header[-60:]!r}, which starts a "
            "thought or other text before the answer, and it ignores `enable_thinking`"
        )
    return header


def _build_frame(tokenizer: "PreTrainedTokenizerBase", form: Format) -> Frame:
    renderer = _create_renderer(tokenizer, form)
    head, _, generation_prompt = renderer.render(_USER).partition(_USER)
    sample = 'a "word"?'
    if renderer.render(sample) != head + sample + generation_prompt:
        raise ValueError("the model's chat template rewrites the user's text")
    if renderer.system and _SYSTEM not in renderer.render(_USER, system=_SYSTEM):
        raise ValueError("the model's chat template ignores `system`. Remove that key")
    if any(text.strip() not in head for text in renderer.demonstrations):
        raise ValueError(
            "the model's chat template drops or rewrites earlier turns. Set `shots: 0`"
        )
    answered = renderer.render(_USER, _ASSISTANT).partition(_USER)[2]
    written, _, closing = answered.partition(_ASSISTANT)
    return Frame(head, _select_answer_header(generation_prompt, written), closing)


def chat_frame(tokenizer: "PreTrainedTokenizerBase", form: Format) -> Frame:
    try:
        return _build_frame(tokenizer, form)
    except ValueError as cause:
        raise SpellscopeError(f"Task {form.task.name!r} has `chat: true`, but {cause}.") from None
