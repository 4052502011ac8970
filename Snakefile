# The workflow is in workflow/. This file lets Snakemake find profiles/default from any folder.

import sys
from pathlib import Path

# Snakemake puts this directory on the import path, where a user's file could shadow a module.
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path(workflow.basedir)]


include: "workflow/Snakefile"


workflow.default_target = "all"  # an included file's is not kept
