"""Config files as people and their editors write them."""

from pathlib import Path

import pytest
from snakemake.common.configfile import load_configfile

from spellscope.configfile import read_config
from spellscope.errors import SpellscopeError

WANTED = {"models": [{"name": "ä", "gpus": 2}, {"name": "b", "gpus": 2}], "seed": 1}
PLAIN = "models:\n  - {name: ä, gpus: 2}\n  - {name: b, gpus: 2}\nseed: 1\n"
JSON = '{\n\t"models": [{"name":"\\u00e4","gpus":2}, {"name":"b","gpus":2}],\n\t"seed": 1\n}'
FILES = {
    "plain": PLAIN,
    "windows": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "merge": "models:\n  - &a {name: ä, gpus: 2}\n  - <<: *a\n    name: b\nseed: 1",
    "json": JSON,
    "json from windows": "\ufeff" + JSON.replace("\t", " ").replace("\n", "\r\n"),
    "template": "__use_yte__: true\n" + PLAIN.replace("seed: 1", "seed: ?3 - 2"),
}


@pytest.mark.parametrize("text", FILES.values(), ids=FILES)
def test_a_config_reads_as_in_snakemake(tmp_path, text):
    (path := tmp_path / "config").write_bytes(text.encode())
    assert read_config(path) == load_configfile(path) == WANTED


def test_the_shipped_configs_read_as_in_snakemake():
    paths = list(Path(__file__).parents[1].glob("config/**/*.yaml"))
    assert paths and [read_config(p) for p in paths] == [load_configfile(p) for p in paths]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (
            b"seed: 1\ndevice: cpu\n'seed': 2",
            "line 3: the key `seed` is given twice, first on line 1",
        ),
        (b"models:\r\n  - name: a\r\n    name: b", "line 3: the key `name` is given twice"),
        (b"a: &a {x: 1}\nb:\n  <<: *a\n  y: 1\n  y: 2", "line 5: the key `y`"),
        (b'{\n\t"a": {"seed": 1,\n\t"seed": 2}}', "line 3: the key `seed` is given twice"),
        (b"a: 1\nb: [1, 2\nc: 3", "line 3: .* from line 2"),
        (b"a:\n\tb: 1", "line 2: .* not tabs"),
        (b'a: 1\nb: "C:\\models"', "line 2: .* single quotes"),
        (b"a: 1\nb: 2026-13-01", "line 2: month"),
        (b"a: 1\nb: *c", "line 2: found undefined alias"),
        (b"a: 1\n---\nb: 2", "line 2: .* another document"),
        (b"a: 1\n\x1a", "line 2: delete the control character"),
        ("a: ä".encode("cp1252"), "not UTF-8"),
        ("a: 1".encode("utf-16"), "not UTF-8"),
        ("a: 1".encode("utf-16-le"), "not UTF-8"),
        (b"# nothing", "holds no settings"),
        (b"- a", "holds no settings"),
    ],
)
def test_a_fault_is_located(tmp_path, content, cause):
    (path := tmp_path / "config").write_bytes(content)
    with pytest.raises(SpellscopeError, match=cause):
        read_config(path)
