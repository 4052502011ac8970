from pathlib import Path

from spellscope.study.script import running

from spellscope.errors import SpellscopeError
from spellscope.models.loading import load_config
from spellscope.report.prose import count_words
from spellscope.store import write_csv
from spellscope.study.loaded import folder, load_prompt
from spellscope.text.dataset import build_dataset, misspelt, mistokenized, with_columns
from spellscope.text.items import word_of
from spellscope.text.wordlist import WordList, read_word_list

with running(snakemake) as job:
    run, settings, prompt = job.run, job.config.dataset, load_prompt(job)
    if run.task.questions_file:
        found = read_word_list(Path(run.task.questions_file).expanduser())
        listed = list(run.form.file)
    elif settings.words_file:
        found = read_word_list(Path(settings.words_file).expanduser())
        listed = list(map(settings.alphabet.normalize, found.words))
    else:
        found = WordList([], [])
        listed = [w for w in prompt.placement.vocabulary if len(w) >= settings.min_length]

    spelt = {word for word in listed if not misspelt(word, settings)}
    shared = set(spelt) if settings.shared else None
    for other in run.sharing_runs:
        theirs = load_prompt(job, other).place(shared)
        shared = {word for word in shared if not mistokenized(theirs.get(word), settings)}
    shown, seed = [word_of(item) for item in run.form.shown], job.config.seed
    words, dropped = build_dataset(
        prompt.place(spelt), settings, shown, seed, listed, shared, found.skipped, run.form
    )
    keys, columns = (
        {"word": list(map(settings.alphabet.normalize, found.words))},
        dict(found.columns),
    )
    for name in list(columns) if run.task.questions_file else ():
        if name.casefold() == "question":
            keys["question"] = [" ".join(cell.split()) for cell in columns[name]]
        if name.casefold() in ("question", "answer"):
            del columns[name]
    words = with_columns(words, keys, columns)

    rows = load_config(folder(job, "weights"), run.model).get_text_config().vocab_size
    if words.token_ids.map(max).max() >= rows:
        raise SpellscopeError(f"The tokenizer has more tokens than the model's {rows} embeddings.")
    reasons = dropped.reason.value_counts().to_dict()
    job.notes = words.attrs = {"vocabulary": rows, "dropped": reasons}
    job.note(f"{run.model.name}: {count_words(words)}.")
    job.save(dataset=words)
    write_csv(Path(job.output.dropped), dropped)
