import shutil
from pathlib import Path

from spellscope.store import atomic, write_text
from spellscope.study import cleaning, publish
from spellscope.study.launch import frozen_study
from spellscope.study.study import RESULTS
from spellscope.study.terminal import NOTE

log = Path(snakemake.log[0])
study = frozen_study(log)
for plain, drawn in publish.report_files(study).items():
    with atomic(study.root / plain) as partial:
        shutil.copyfile(study.root / drawn, partial)

outdated = publish.outdated(study)
cleaning.delete(outdated, study.root / RESULTS)
folders = ", ".join(sorted({str(path.parent) for path in outdated}))
note = f"{NOTE}Withdrew {len(outdated)} files that this config does not make, from {folders}. "
note += "Their originals are kept.\n"
write_text(log, (note if outdated else "") + "".join(f"{path}\n" for path in outdated))
