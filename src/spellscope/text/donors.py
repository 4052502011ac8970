"""Pairs of words that can stand in for each other up to a position, and differ at it."""

from collections import defaultdict, deque
from collections.abc import Hashable

from spellscope.text.items import Words, as_tokens, word_of
from spellscope.text.prompt import Format


def pair_up(form: Format, words: Words, pool: Words, position: int) -> list[tuple[str, str]]:
    """Half as many pairs as `words`, from those that have a donor among them or else in `pool`.

    A donor has as many tokens, and the same letters before `position` or the same question. What
    the model has seen so far then fits both words.
    """
    everyone = {
        item: tokens for item, tokens in {**words, **pool}.items() if form.has(item, position)
    }

    def group(item: str) -> Hashable:
        return len(as_tokens(everyone[item])), form.given(item, position)

    # By group and by what stands at the position, in the order of the sample.
    waiting: dict[Hashable, dict[str, deque[str]]] = defaultdict(lambda: defaultdict(deque))
    for item in everyone:
        waiting[group(item)][form.gold(item)[position - 1]].append(item)
    rank, pairs = {item: number for number, item in enumerate(everyone)}, list[tuple[str, str]]()
    for item in (item for item in words if item in everyone):
        queues = waiting[group(item)]
        own = queues[form.gold(item)[position - 1]]
        if not own or own[0] != item:  # it is a donor already
            continue
        own.popleft()
        others = [
            q for q in queues.values() if q and q is not own and word_of(q[0]) != word_of(item)
        ]
        if others:
            pairs.append((item, min(others, key=lambda queue: rank[queue[0]]).popleft()))
        if len(pairs) == max(len(words) // 2, 1):
            break
    return pairs
