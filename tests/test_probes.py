import literal
import numpy as np
import pandas as pd
import pytest
import tiny
import torch

from spellscope.config import Alphabet, ProbeSettings, Task
from spellscope.errors import SpellscopeError
from spellscope.measure.probes import Prober, Targets, input_controls, shuffled_control
from spellscope.measure.training import Fit, train
from spellscope.text.folds import assign_folds
from spellscope.text.prompt import Format

FORM = Format(Task(), Alphabet.model_validate("english"))
SETTINGS = ProbeSettings(folds=3, hidden=32, learning_rate=0.01, max_epochs=30, dtype="float32")


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("kind", ["mlp", "linear"])
def test_batched_training_matches_a_plain_loop(kind, device):
    settings = SETTINGS.model_copy(update={"kind": kind, "batch_size": 32, "min_improvement": 0.03})
    labels, fits = torch.arange(200) % 5, []
    for seed, signal in enumerate((0.5, 1.5, 6.0)):
        features = 100 + 7 * (noise(200, 12, seed=seed) + signal * torch.eye(12)[labels])
        fits.append(Fit(features, labels, torch.arange(121 + seed), torch.arange(130, 200), seed))
    trained = train(fits, 5, settings, torch.device(device), torch.float32)
    assert len({result.epochs for result in trained}) > 1  # each stopped on its own
    alone = [train([fit], 5, settings, torch.device(device), torch.float32)[0] for fit in fits]
    for fit, result in zip(fits * 2, trained + alone, strict=True):
        predictions, epochs = literal.probe(fit, 5, settings)
        assert result.epochs == epochs
        assert (result.predictions == predictions).all()


def targets(rule, count=600):
    random = np.random.default_rng(0)
    words = {"".join(random.choice(list("abcdef"), 8, p=[0.3, *[0.14] * 5])) for _ in range(count)}
    words = sorted(word[:2] + rule(word) + word[3:] for word in words)
    return Targets.at(3, FORM, words, assign_folds(words, SETTINGS, 0))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_probe_does_not_depend_on_its_company(dtype, device):
    target = targets(lambda word: word[2])
    problems = {
        signal: target.problem(noise(len(target.words), 26) + signal * torch.eye(26)[target.labels])
        for signal in (0, 2, 20)
    }
    prober = Prober(SETTINGS.model_copy(update={"dtype": dtype}), 26, where=device)
    together, alone = prober.predict(problems), prober.predict({2: problems[2]})
    assert (together[2] == alone[2]).mean() > (0.995 if dtype == "float32" else 0.95)
    scores = [(predicted == target.labels).mean() for predicted in together.values()]
    assert scores[0] < 0.33 < 0.5 < scores[1] < 0.9 < scores[2]


@pytest.mark.parametrize(
    ("planted", "fire"),
    [
        ("nowhere", set()),
        ("prefix", {"prefix", "embedding_and_prefix"}),
        ("word", {"embedding_and_prefix"}),
        ("query", {"query_embedding"}),
        ("last", set()),  # shuffling the labels must destroy even a perfect signal
    ],
)
def test_each_control_fires_only_on_its_own_signal(planted, fire):
    target = targets(lambda word: word[1 if planted == "prefix" else 2])
    features = {
        name: noise(len(target.words), 6, seed=len(name)) for name in ("word", "query", "last")
    }
    if planted in features:
        features[planted] += 10 * torch.eye(6)[target.labels]
    prober, last = Prober(SETTINGS, 26, where="cpu"), features.pop("last")
    table = pd.concat(
        [input_controls(prober, target, **features), shuffled_control(prober, target, last)]
    )
    scores = table.groupby("control").correct.mean()
    assert scores["majority"] == pytest.approx((target.labels == 0).mean())
    assert (scores[list(fire)] > 0.9).all()
    assert (scores.drop(list(fire)) <= scores["majority"] + 0.01).all()


def test_folds_are_seeded_balanced_and_keep_families():
    folds = assign_folds(tiny.WORDS, SETTINGS, 0)
    assert np.ptp(np.bincount(folds)) <= 1
    assert (folds == assign_folds(tiny.WORDS, SETTINGS, 0)).all()
    assert (folds != assign_folds(tiny.WORDS, SETTINGS, 1)).any()
    words = [word + end for word in tiny.WORDS for end in ("", "al")]
    families = assign_folds(words, ProbeSettings(folds=3, split="families"), 0)
    assert (families[::2] == families[1::2]).all()
    random = assign_folds(words, SETTINGS, 0)
    assert (random[::2] != random[1::2]).any()
    with pytest.raises(SpellscopeError, match="2 words are too few"):
        assign_folds(words[:2], SETTINGS, 0)


@pytest.mark.parametrize(
    ("given", "words", "size"),
    [
        ({"folds": 3}, 1500, (128, 256, 0.002)),
        ({"folds": 3}, 5000, (256, 256, 0.001)),
        ({}, 19724, (256, 256, 0.001)),
        ({"kind": "linear"}, 100, (256, 256, 0.001)),
        ({"batch_size": 256}, 100, (256, 256, 0.001)),
        ({"hidden": 16}, 100, (16, 256, 0.001)),
    ],
)
def test_a_probes_size_follows_the_data_unless_any_of_it_is_set(given, words, size):
    assert ProbeSettings(**given).size(words) == size


def test_probes_on_separate_cores_give_what_one_core_gives(monkeypatch):
    monkeypatch.setattr(Prober, "_enough_weights", 1)
    target, before, found = targets(lambda word: word[2]), torch.get_num_threads(), []
    problems = {n: target.problem(noise(len(target.words), 26, seed=n)) for n in range(3)}
    for threads in (1, 3):
        torch.set_num_threads(threads)
        found.append(Prober(SETTINGS, 26, where="cpu").predict(problems))
    torch.set_num_threads(before)
    np.testing.assert_equal(*found)
