"""Keys, tiles and resources, without running anything."""

import random

from spellscope.study.script import only

import pytest
from pydantic import BaseModel
from studies import CONFIG, MODEL, SLASH, SPACE, changed, prepare

from spellscope.analysis.shape import Shape
from spellscope.config import parse_config
from spellscope.models.units import Units
from spellscope.steps import STEPS
from spellscope.study import resources
from spellscope.study.job import Job
from spellscope.study.study import Study
from spellscope.study.survey import survey
from spellscope.study.tiles import Tile, cover, numbers, span


def size(parameters, hidden, words, units, engine="fast"):
    widths = {"parameters": parameters, "hidden": hidden, "state_width": hidden}
    rest = {"architecture": "any", "context": None, "attention_only": True, "no_neurons": None}
    shape = Shape(engine=engine, heads=[4] * 3, units=[units] * 3, **widths, **rest)
    return resources.Size(shape, words, 10)


SMALL, LARGE = size(10**8, 512, 1000, Units(2048)), size(8 * 10**9, 4096, 20000, Units(14336))


@pytest.fixture(autouse=True)
def in_a_study(trained_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(prepare(tmp_path, trained_folder))


def first_run(config=CONFIG):
    return survey(parse_config(config)).first


def altered(section, name=""):
    """Copies of `section` in which one value is another, with its dotted name."""
    for key, value in section:
        if isinstance(value, BaseModel):
            others = altered(value, f"{name}{key}.")
        elif key in ("models", "tasks") and value:
            others = ((n, [first, *value[1:]]) for n, first in altered(value[0], f"{key}."))
        elif isinstance(value, bool | int | float):
            others = [(name + key, (not value) if isinstance(value, bool) else value + 1)]
        elif key in ("stages", "checkpoints", "shots", "demonstrations", "models", "positions"):
            continue
        else:
            others = [(name + key, ["other"] if isinstance(value, list) else "other")]
        yield from ((dotted, section.model_copy(update={key: new})) for dotted, new in others)


@pytest.mark.filterwarnings("ignore:Pydantic serializer")
def test_every_setting_is_in_a_key_unless_it_only_schedules_or_names():
    study = first_run().study

    def keys(config):
        run = Study.model_construct(**dict(study) | {"config": config})
        run.facts["other"] = run.facts["tiny"]
        return {run.first.key(rule) for rule in STEPS if rule not in ("summarize", "draw_report")}

    unkeyed = {name for name, config in altered(study.config) if keys(config) == keys(study.config)}
    # A place is keyed by what is found there, and `controls` only adds or removes steps.
    places = {"source", "revision", "tokenizer", "tokenizer_revision"}
    places |= {"adapter", "adapter_revision"}
    harmless = {
        "name",
        "label",
        "spare",
        "repeats",
        "gpus",
        "layers",
        "device",
        "controls",
        *places,
    }
    sections = ("jobs.", "cluster.", "report.")
    assert {n.split(".")[-1] for n in unkeyed if not n.startswith(sections)} == harmless


def test_a_job_cannot_read_a_setting_that_its_key_lacks():
    view = only(parse_config(CONFIG), ["seed", "neurons.words"])
    assert (view.seed, view.neurons.words) == (0, 6)
    for section, name in ((view, "probes"), (view.neurons, "consensus")):
        with pytest.raises(AttributeError):
            getattr(section, name)


@pytest.mark.parametrize("seed", range(3))
def test_new_tiles_cover_just_the_missing_cells_within_their_size(seed):
    draw = random.Random(seed)

    def some(highest, lowest):
        return tuple(sorted(draw.sample(range(lowest, highest), draw.randint(1, 5))))

    for _ in range(200):
        axes = draw.choice([(1, 1), (1, 0), (0, 1)])
        whole, *ready = (
            Tile(some(7, 0) * axes[0], some(7, 1) * axes[1]) for _ in range(draw.randint(1, 4))
        )
        sizes = draw.randint(1, 4), draw.randint(1, 4)
        tiles = cover(whole, ready, *sizes)
        new = [tile for tile in tiles if tile not in ready]
        missing = whole.cells.difference(*(tile.cells for tile in ready))
        assert sorted(map(str, missing)) == sorted(str(c) for tile in new for c in tile.cells)
        assert whole.cells <= set().union(*(tile.cells for tile in tiles))
        for layers, positions in new:
            assert len(set(layers) - {0}) <= sizes[0] and len(positions) <= sizes[1]
            assert numbers(span(layers)) == layers


def test_limits_follow_the_model_the_work_and_the_attempt():
    def need(size, attempt=1, config=CONFIG):
        job = Job(first_run(config), "attribute_neurons", Tile((1, 2), (1, 2, 3)))
        return resources.limits(job, size, attempt)

    assert need(SMALL)["mem_mb"] < 10_000 < 32_000 < need(LARGE)["mem_mb"]
    assert need(LARGE, 2)["mem_mb"] == pytest.approx(2 * need(LARGE)["mem_mb"], abs=1)
    more = changed(neurons={"words": 1000})
    assert need(LARGE, config=more)["runtime"] > 10 * need(LARGE)["runtime"]
    plain = size(8 * 10**9, 4096, 20000, Units(14336), "plain")
    assert need(plain, config=more)["runtime"] > 5 * need(LARGE, config=more)["runtime"]
    assert need(LARGE, 3, changed(cluster={"max_minutes": 30}))["runtime"] == 30


def test_the_report_of_many_models_gets_more_time():
    def minutes(count):
        models = [MODEL | {"name": f"m{n}"} for n in range(count)]
        job = Job(first_run(changed(models=models, tasks=[SPACE, SLASH])), "draw_report")
        return resources.limits(job, SMALL)["runtime"]

    assert minutes(40) > minutes(1) + 60


def test_light_and_heavy_jobs_have_their_own_qos_and_constraint():
    run = first_run(changed(cluster={"qos": "normal", "gpu_qos": "gpu", "constraint": "ib"}))
    light, heavy = (resources.placement(Job(run, rule)) for rule in ("summarize", "spell_words"))
    assert (light["qos"], light["constraint"], "gpu" in light) == ("normal", "ib", False)
    assert (heavy["qos"], heavy["constraint"], heavy["gpu"]) == ("gpu", "ib", 1)
