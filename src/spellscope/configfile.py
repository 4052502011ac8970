"""A config file, read as Snakemake reads it, but with no setting lost and every fault located."""

__lazy_modules__ = ["yte"]

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
import yte

from spellscope.errors import SpellscopeError

_MERGE = "tag:yaml.org,2002:merge"


def read_config(path: Path | str) -> dict[str, Any]:
    """The settings in a YAML or JSON file."""
    path = Path(path)
    try:
        text = path.read_text(encoding="utf-8")
        if "\0" in text:  # UTF-16 of plain letters is valid UTF-8
            raise UnicodeError
        settings = _parse(text, path)
    except UnicodeError:
        raise SpellscopeError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise SpellscopeError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        raise SpellscopeError(f"{path}, {_located(error)}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise SpellscopeError(f"{path}, line {line}: delete the control character.") from None
    if not isinstance(settings, dict):
        raise SpellscopeError(f"{path} holds no settings: it needs lines of the form `key: value`.")
    return settings


def _parse(text: str, path: Path) -> Any:
    try:
        settings = json.loads(text)
    except json.JSONDecodeError:
        pass
    else:
        # JSON is YAML but for its tabs, and only the YAML parser knows the line of a key.
        _refuse_repeats(text.replace("\t", " "), path)
        return settings
    _refuse_repeats(text, path)
    settings = yaml.load(text, _Loader)
    if isinstance(settings, dict) and settings.pop("__use_yte__", None):
        return yte.process_yaml(text)
    return settings


class _Loader(yaml.FullLoader):
    """Snakemake's loader. A value that it cannot build, such as 2026-13-01, gets its line."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except ValueError as error:
            raise yaml.MarkedYAMLError(problem=str(error), problem_mark=node.start_mark) from None


def _refuse_repeats(text: str, path: Path) -> None:
    loader = _Loader(text)
    for mapping in _mappings(loader.get_single_node(), set()):
        lines: dict[Any, int] = {}
        for node in (key for key, _ in mapping.value if isinstance(key, yaml.ScalarNode)):
            key = node.value if node.tag == _MERGE else loader.construct_object(node)
            line = node.start_mark.line + 1
            if key in lines:
                raise SpellscopeError(
                    f"{path}, line {line}: the key `{node.value}` is given twice, first on line "
                    f"{lines[key]}. Join the two or delete one."
                )
            lines[key] = line


def _mappings(node: yaml.Node | None, seen: set[yaml.Node]) -> Iterator[yaml.MappingNode]:
    if not isinstance(node, yaml.CollectionNode) or node in seen:
        return
    seen.add(node)
    children = node.value
    if isinstance(node, yaml.MappingNode):
        yield node
        children = [value for _, value in node.value]
    for child in children:
        yield from _mappings(child, seen)


def _located(error: yaml.MarkedYAMLError) -> str:
    found, begun = error.problem_mark, error.context_mark
    assert found is not None
    message = f"line {found.line + 1}: {error.problem}"
    if begun and begun.line != found.line:
        message += f" ({error.context}, from line {begun.line + 1})"
    if "'\\t'" in message:
        return f"{message}. Use spaces, not tabs."
    if "escape" in message:
        return f"{message}. Put text with backslashes in single quotes."
    return f"{message}."
