from spellscope.study.script import running

from spellscope.errors import SpellscopeError
from spellscope.report.prose import count_words
from spellscope.study.loaded import load_prompt

with running(snakemake) as job:
    anatomy, prompt, words = job.read("anatomy"), load_prompt(job), job.words()
    lines = prompt.lines(words)
    needed = len(prompt.prefix) + 2 * max(len(line.tokens) for line in lines)
    if needed > (limit := anatomy["shape"]["context"] or needed) > 0:
        raise SpellscopeError(f"The task needs {needed} tokens, and the model takes {limit}.")

    prompt.answers(lines[:1], [lines[0].tokens])  # it must also read back as it was written
    size = {
        "words": len(words),
        "eligible_words": len(job.dataset),
        "tokens": sum(len(line.tokens) for line in lines) / len(words),
        "asked": sum(line.start for line in lines) / len(words),
    }
    check = {"words": count_words(job.dataset), "bos": str(prompt.bos)}
    job.save(check=anatomy | check | {"size": size, "example": prompt.example(lines[0])})
