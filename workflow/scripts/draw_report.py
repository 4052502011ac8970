from pathlib import Path

from spellscope.study.script import running

from spellscope.analysis.results import Results
from spellscope.report.figures import representatives
from spellscope.report.page import write_report
from spellscope.report.prose import cautions, headlines
from spellscope.store import write_text

with running(snakemake) as job:
    files = {run: [] for run in job.study.runs}
    for path in map(Path, job.input.tables):
        files[path.parts[-4:-2]].append(path)
    runs = [Results(run.results, files=files[name]) for name, run in job.study.runs.items()]
    for sentence in cautions(runs):
        job.note(sentence)
    text = Path(job.output.headlines)
    write_report(runs, text.parent, job.config.report)
    write_text(
        text, "\n".join(headlines(representatives([run for run in runs if run.repeat == 1])))
    )
