"""Several jobs on one machine: their threads, their memory and their start."""

import os
import re
import shutil
import subprocess
import sys
import threading
import time
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest
import torch
from studies import SPACE, changed, command, shared_server, snakemake

from spellscope.models import devices
from spellscope.models.threads import on_each_core
from spellscope.store import read_json, write_json
from spellscope.study import cgroups, resources
from spellscope.study.job import Job
from spellscope.study.sharing import Machine
from spellscope.study.study import Study
from spellscope.study.tiles import Tile

GB = 1e9
ON_GPU = {"device": "H100", "dtype": "bfloat16", "attribution_products": "split bfloat16"}


def pretend(folder, parameters, tried):
    """The finished tiny run, as if its model had been found to be this one."""
    frozen = next(folder.glob("work/.studies/*.json")).read_bytes()
    run = Study.model_validate_json(frozen).model_copy(update={"root": folder}).first
    check = read_json(path := folder / resources.check_file(run))
    write_json(path, check | {"shape": check["shape"] | {"parameters": int(parameters)}})
    trial = read_json(path := folder / run.folder("try_model") / "trial.json")
    write_json(path, trial | {"checked_on": tried})
    return run


@pytest.mark.parametrize(
    ("machine", "parameters", "tried", "threads"),
    [
        (Machine(2, 64 * GB, None), 1e6, {"device": "cpu"}, 2),
        (Machine(64, 512 * GB, None), 1e6, {"device": "cpu"}, 4),
        (Machine(64, 13 * GB, None), 1e6, {"device": "cpu"}, 32),  # memory for two
        (Machine(64, 512 * GB, None), 4e10, {"device": "cpu"}, 64),  # long
        (Machine(16, 128 * GB, 80 * GB), 4e8, ON_GPU, 4),
        (Machine(16, 128 * GB, 80 * GB), 8e9, ON_GPU, 8),
        (Machine(16, 128 * GB, 80 * GB), 8e9, {"device": "H100", "dtype": "bfloat16"}, 16),
        (Machine(16, 128 * GB, 80 * GB), 8e9, ON_GPU | {"dtype": "float32"}, 16),
        (Machine(16, 128 * GB, 40 * GB), 8e9, ON_GPU, 16),
        (Machine(16, 128 * GB, 0), 4e8, ON_GPU, 16),
        (Machine(16, 128 * GB, 80 * GB), 4e8, {"device": "cpu"}, 16),  # torch may not see it
    ],
)
def test_a_job_takes_the_share_of_the_cores_that_it_needs_of_anything(
    study, machine, parameters, tried, threads
):
    assert machine.threads(Job(pretend(study, parameters, tried), "spell_words")) == threads


def test_probes_leave_room_that_a_model_would_take(study):
    job = Job(pretend(study, 8e9, ON_GPU), "train_probes", Tile((1,), (1,)))
    assert Machine(16, 128 * GB, 80 * GB).threads(job) == 4


@pytest.mark.parametrize(
    ("answer", "megabytes"),
    [
        ("80000 MiB, Default, Disabled\n30000 MiB, Default, [N/A]", 30000),
        ("80000 MiB, Exclusive_Process, Disabled", 0),
        ("80000 MiB, Default, Enabled", 0),
        ("[Insufficient Permissions], Default, [N/A]", 0),
        ("A warning\n80000 MiB, Default, Disabled", 0),
        ("", None),
    ],
)
def test_only_a_gpu_that_allows_it_is_shared(tmp_path, monkeypatch, answer, megabytes):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{answer}'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert Machine.here(8, use_gpu=True).gpu_memory == (megabytes and megabytes * 2**20)
    assert Machine.here(8, use_gpu=False).gpu_memory is None


def test_an_allocations_memory_limit_is_found(tmp_path):
    files = {
        "proc/self/cgroup": "4:memory:/slurm/job\n0::/job/step\n",
        "sys/fs/cgroup/memory/slurm/job/memory.limit_in_bytes": "7\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
        "sys/fs/cgroup/job/memory.max": "5\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cgroups.read_memory_limits(tmp_path)) == [7, 5]


@pytest.mark.parametrize(
    ("budget", "room", "limits"), [(None, 60, []), (41 * GB, 24, [0.5]), (GB, 12, [0.35])]
)
def test_a_job_keeps_to_its_share_of_the_gpu(monkeypatch, budget, room, limits):
    told, device = [], torch.device("cuda")
    cuda = SimpleNamespace(
        mem_get_info=lambda _: (58 * GB, 80 * GB),
        memory_allocated=lambda _: 16 * GB,
        memory_reserved=lambda _: 18 * GB,
        set_per_process_memory_fraction=lambda share, _: told.append(share),
    )
    monkeypatch.setattr(devices, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(devices, "_gpu_budget", float("inf"))
    devices.keep_to_budget(device, budget)
    assert devices.batch_bytes(device) == pytest.approx(0.7 * room * GB) and told == limits


def test_workers_share_out_the_threads_and_give_them_back():
    before, seen, together = torch.get_num_threads(), [], threading.Barrier(2, timeout=30)

    def work(item):
        together.wait()
        seen.append(torch.get_num_threads())
        return 1 / item

    torch.set_num_threads(4)
    try:
        with pytest.raises(ZeroDivisionError):
            on_each_core(work, [1, 0], most=8)
        assert seen == [2, 2] and torch.get_num_threads() == 4
    finally:
        torch.set_num_threads(before)


def test_small_jobs_get_part_of_a_large_machine(study):
    config = changed(tasks=[SPACE], spelling={"words": 11}, lens={"words": 11})
    roomy = "import psutil; psutil.virtual_memory = lambda: type('', (), {'available': 1e12})\n"
    roomy += "from spellscope.study import cgroups; cgroups.read_memory_limits = lambda: []"
    snakemake(study, config, "spelling", "lens", "--cores", "8", before=roomy)
    logs = [*study.glob("logs/spell_words/**/*.log"), *study.glob("logs/read_lens/**/*.log")]
    newest = sorted(logs, key=lambda log: log.stat().st_mtime)[-1].read_text()
    assert "torch threads: 4" in newest
    listed = "".join(path.read_text() for path in study.glob(".snakemake/log/*"))
    assert re.findall(r"threads: (\d+)", listed) == ["4", "4"]


@pytest.mark.skipif(sys.platform != "linux", reason="jobs are forked on Linux only")
@pytest.mark.parametrize("victim", ["stand-in", "job"])
def test_a_forked_job_and_its_stand_in_die_together(study, victim):
    config = changed(tasks=[SPACE], probes={"max_epochs": 10**6, "patience": 10**6})
    shutil.rmtree(study / "logs")
    line = command(study, config, "probes", "--cores", "1", "--omit-from", "probe_embeddings")
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    driver = psutil.Popen(line, env=os.environ | shared_server(), **output)
    try:
        while not (logs := [*study.glob("logs/train_*/**/*.????????-??????-*.log")]):
            assert driver.poll() is None, driver.stdout.read()
            time.sleep(0.05)
        # An attempt's log ends in its process id. Only a process of this suite is ever killed.
        ours = {child.pid: child for child in psutil.Process().children(recursive=True)}
        job = ours[int(logs[0].stem.rpartition("-")[2])]
        own = driver.children(recursive=True)
        assert job not in own
        both = {"stand-in": own[-1], "job": job}
        both[victim].kill()
        assert not psutil.wait_procs(both.values(), timeout=30)[1]
        assert any("It was killed" in said for said in driver.stdout)
    finally:
        with suppress(psutil.Error):
            for process in [driver, *driver.children(recursive=True)]:
                process.kill()
        driver.stdout.close()
