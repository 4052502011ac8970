from spellscope.study.script import running

from spellscope.analysis.gathering import ablation_tables, read_tiles

with running(snakemake) as job:
    spelled, job.notes = read_tiles(job.input.tiles, ["ablated_position"], job.config.positions)
    job.save(**ablation_tables(spelled, job.config.positions, job.config.seed)._asdict())
