"""Files that are written whole or not at all, and that carry their provenance."""

# Planning a workflow reads only JSON.
__lazy_modules__ = ["numpy", "pandas", "safetensors", "safetensors.numpy"]

import hashlib
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from spellscope.errors import SpellscopeError

FORMAT_VERSION = 1
PARTIAL_SUFFIX = ".partial"


def fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a private name to write to. It becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())  # a network file system reports a full disk only now
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def require_finite(values: "np.ndarray", what: object) -> None:
    if not np.isfinite(values).all():
        raise SpellscopeError(f"Non-finite values in {what}. Nothing was written.")


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def write_table(path: Path, table: "pd.DataFrame", **notes: Any) -> None:
    """Write Parquet. `notes` come back as the table's `attrs`."""
    for name, column in table.select_dtypes("floating").items():
        require_finite(column.to_numpy(), f"column {name} of {path}")
    table = table.copy(deep=False)
    table.attrs = {"format_version": FORMAT_VERSION, **notes}
    with atomic(path) as partial:
        table.to_parquet(partial, index=False, write_page_checksum=True)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        raise SpellscopeError(f"{path} is missing or damaged: delete it and run again.") from error


def read_table(path: Path, **options: Any) -> "pd.DataFrame":
    with _reading(path):
        return pd.read_parquet(path, page_checksum_verification=True, **options)


def write_csv(path: Path, table: "pd.DataFrame") -> None:
    """Write CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def as_text(cell: Any) -> Any:
        risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if risky else cell

    text = table.select_dtypes(exclude=["number", "bool"])
    safe = table.assign(**{name: column.map(as_text) for name, column in text.items()})
    write_text(path, safe.to_csv(index=False, lineterminator="\r\n"))


def write_arrays(path: Path, arrays: Mapping[str, "np.ndarray"], **notes: Any) -> None:
    """Write safetensors. `notes` come back from `read_notes`."""
    for array in arrays.values():
        require_finite(array, path)
    packed = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    with atomic(path) as partial:
        partial.write_bytes(save(packed, metadata={"notes": json.dumps(notes)}))


def read_array(path: Path, name: str) -> "np.ndarray":
    with _reading(path), safe_open(path, "numpy") as file:
        return file.get_tensor(name)


def read_notes(path: Path) -> dict[str, Any]:
    with _reading(path), safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["notes"])
