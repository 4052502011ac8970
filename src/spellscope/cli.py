"""The `spellscope` command, for use outside a checkout."""

import argparse
import gc
import os
import shutil
import sys
from pathlib import Path
from typing import Any, NoReturn

from spellscope.configfile import read_config
from spellscope.errors import SpellscopeError
from spellscope.study.cgroups import count_usable_cores

_PACKAGE = Path(__file__).parent
# A wheel carries the workflow inside the package. In a checkout it is at the top.
_BUNDLE = _PACKAGE / "bundle" if (_PACKAGE / "bundle").is_dir() else _PACKAGE.parents[1]
_CONFIG = Path("config/config.yaml")
_TASK_OPTIONS = ["kind", "template", "chat", "system", "separator", "demonstrations", "shots"]
_TASK_OPTIONS += ["questions_file"]
_MODEL_OPTIONS = ["revision", "tokenizer", "adapter", "dtype", "engine", "bos", "trust_remote_code"]
_FORMS: dict[str, dict[str, Any]] = {
    "chat": {"action": "store_true"},
    "trust_remote_code": {"action": "store_true"},
    "demonstrations": {"nargs": "*", "metavar": "WORD"},
}


def init(folder: Path) -> None:
    sources = [
        path for name in ("config", "profiles/slurm") for path in (_BUNDLE / name).rglob("*")
    ]
    for source in filter(Path.is_file, sorted(sources)):
        target = folder / source.relative_to(_BUNDLE)
        if target.exists():
            print(f"kept {target}")
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
    print(f"Edit {folder / _CONFIG}, then run `spellscope run` in {folder.absolute()}.")


def run(arguments: list[str]) -> NoReturn:
    """Become Snakemake. The folder's own config lies under any other that is named."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--configfile", "--configfiles", nargs="+", default=[], action="extend")
    parser.add_argument("--directory", "-d", type=Path, default=Path())
    known, rest = parser.parse_known_args(arguments)
    own = known.directory / _CONFIG
    configs = [*([str(own)] if own.is_file() else []), *known.configfile]
    for path in configs:
        read_config(path)  # Snakemake's own message for a faulty file has no line
    options = ["--snakefile", str(_BUNDLE / "Snakefile"), "--directory", str(known.directory)]
    if not any(word.startswith(("--profile", "--executor")) for word in rest):
        options = ["--cores", str(count_usable_cores()), *options]
    command = [*options, *rest, *(["--configfile", *configs] if configs else [])]
    # Without -P, a file such as tokenize.py in the working directory would shadow that module.
    os.execv(sys.executable, [sys.executable, "-P", "-m", "snakemake", *command])


def clean(arguments: list[str]) -> NoReturn:
    """Through Snakemake, so that the config is read exactly as a run reads it."""
    rest = [word for word in arguments if word != "--delete"]
    run(["list_unneeded" if rest == arguments else "delete_unneeded", *rest, "--quiet", "host"])


def report(results: Path) -> None:
    from spellscope.analysis.results import read_study
    from spellscope.report.page import write_report

    runs, settings = read_study(results)
    write_report(runs, results, settings)


def explain(args: argparse.Namespace) -> None:
    from spellscope.config import Alphabet, ModelEntry, Task, parse
    from spellscope.study.launch import yield_to_neighbours
    from spellscope.text.given import items_for
    from spellscope.text.prompt import Format

    given = {name: value for name, value in vars(args).items() if value is not None}
    task = parse(Task, {name: given[name] for name in _TASK_OPTIONS if name in given})
    settings = {name: given[name] for name in _MODEL_OPTIONS if name in given}
    word = args.word if args.question is None else (args.word, args.question)
    # All that can be refused without the model, before it is loaded.
    parse(ModelEntry, {"name": "model", "source": args.model, **settings})
    items_for(Format(task, parse(Alphabet, args.alphabet)), [word])
    if args.output.is_dir():
        raise SpellscopeError(f"--output {args.output} is a folder.")
    os.environ.setdefault("TQDM_DISABLE", "1")
    yield_to_neighbours()
    gc.set_threshold(100_000)  # collecting garbage would add a fifth to torch's import
    from spellscope.scope import Scope

    scope = Scope.load(args.model, task, args.alphabet, args.device, **settings)
    page = scope.explain(word)
    page.save(args.output)
    print(f"It writes {page.trials.output.iloc[0]!r}. The page is {args.output.absolute()}")


def _add_explain(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a Hub name or a folder")
    parser.add_argument("word")
    parser.add_argument("--output", "-o", type=Path, default=Path("explanation.html"))
    parser.add_argument("--question", "--letter", help="what is asked, in a task of questions")
    parser.add_argument("--alphabet", default="english")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    for title, names in (("a task's keys", _TASK_OPTIONS), ("a model's keys", _MODEL_OPTIONS)):
        group = parser.add_argument_group(f"{title} (see config/README.md)")
        for name in names:
            group.add_argument(f"--{name.replace('_', '-')}", **_FORMS.get(name, {}))


def main() -> None:
    try:
        _dispatch()
    except (SpellscopeError, OSError) as error:
        sys.exit(str(error))


def _dispatch() -> None:
    if sys.argv[1:2] == ["run"]:
        run(sys.argv[2:])
    if sys.argv[1:2] == ["clean"] and not {"-h", "--help"} & set(sys.argv):
        clean(sys.argv[2:])
    parser = argparse.ArgumentParser(prog="spellscope", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("run", help="run the study; other arguments go to Snakemake")
    _add_explain(commands.add_parser("explain", help="write a page about one word"))
    cleaner = commands.add_parser("clean", help="list what the config no longer needs")
    cleaner.add_argument("--delete", action="store_true", help="and delete it")
    cleaner.add_argument("--configfile", help="as for `run`, like any other argument")
    starter = commands.add_parser("init", help="write a config and the SLURM profile")
    starter.add_argument("folder", type=Path, nargs="?", default=Path())
    drawer = commands.add_parser("report", help="redraw from a results folder alone")
    drawer.add_argument("folder", type=Path, nargs="?", default=Path("results"))
    args = parser.parse_args()
    if args.command == "explain":
        explain(args)
    else:
        {"init": init, "report": report}[args.command](args.folder)
