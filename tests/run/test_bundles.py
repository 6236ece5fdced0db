"""A bundle starts another host warm, and a bad one is refused by name."""

import dataclasses
import functools
import hashlib
import http.server
import json
import os
import random
import subprocess
import sys
import threading
import zipfile

import pytest

import gemmtune
from gemmtune.tuner.errors import InputError, NewerFormatError
from gemmtune.tuner.fleet import bundle as bundles
from gemmtune.tuner.fleet.bundle import Bundle, fetched, write_bundle
from gemmtune.tuner.results import Subject, write_results
from gemmtune.tuner.run import saving
from gemmtune.tuner.run.closing import closing_lines
from gemmtune.tuner.run.settings import Settings
from gemmtune.tuner.store import Store
from gemmtune.tuner.values import Status
from tests.stores import OWN_TOOLCHAIN, command, own_measurement
from tests.support import ROOT, child_env

from .test_answers import by_cost, doubled

pytestmark = pytest.mark.compiler

NO_STORE = {"db": None, "out": None}
CODE = {"triton/KEY/k.cubin": b"code".upper, "torch/torch-2-cpython-311/abc": b"pickle".upper}


@pytest.fixture
def save(program, tmp_path, monkeypatch):
    """Runs the kernel under `--save`, and gives the flags for a host with only that bundle."""
    from triton import JITFunction, knobs

    monkeypatch.setattr(saving, "atexit", type("", (), {"register": print, "unregister": id}))
    monkeypatch.setattr(JITFunction, "run", JITFunction.run)

    def run(configs, name="job.bundle", flags=None, **options):
        doubled(program, configs, flags={"save": tmp_path / name, **(flags or {})}, **options)
        saving.pack()
        return NO_STORE | {"bundle": tmp_path / name}

    yield run
    del knobs.cache.manager_class


def closing(program, tmp_path):
    return closing_lines(list(map(json.loads, (tmp_path / "tally").read_text().splitlines())))


def test_a_hit_from_a_bundle_times_nothing_and_needs_no_home(program, save, tmp_path):
    flags = save(configs := by_cost(program, 64, 128))
    os.environ["XDG_DATA_HOME"] = "/dev/null/share"
    assert doubled(program, configs, flags=flags | {"frozen": True, "strict": True}) == 64
    assert (len(program.launches), program.said) == (1, "")
    used, heading, _, total = closing(program, tmp_path)
    (seconds,) = {r.call.seconds for r in program.records() if r.call.seconds}
    assert (heading.split()[-1], total.split()[-1]) == ("saved", f"{seconds:.1f}")
    assert used.endswith("answers 1 of 1; passed over 0; compiled 0")


def test_a_bundle_has_what_was_looked_up_and_checked_too(program, save):
    doubled(program, configs := by_cost(program, 64, 128))
    flags = save(configs, n=120, flags={"frozen": True})
    assert (doubled(program, configs, 120, flags=flags), len(program.launches)) == (64, 1)


def test_bundles_and_installs_stack_and_the_rest_is_counted(program, save, tmp_path):
    configs = by_cost(program, 64, 128)
    first, second = (save(configs, f"{s}.bundle", extra={"SCALE": s})["bundle"] for s in (2, 3))
    elsewhere = [dataclasses.replace(r, device="h100", description="") for r in program.records()]
    write_bundle(tmp_path / "h100.bundle", elsewhere, {})
    os.environ["GEMMTUNE_BUNDLE"] = f"{first}:{tmp_path / 'h100.bundle'}"
    doubled(program, configs, extra={"SCALE": 2}, flags=NO_STORE | {"frozen": True})
    assert closing(program, tmp_path)[0].endswith("answers 1 of 3; passed over 2; compiled 0")
    gemmtune.install(bundle=second)
    assert (len(Settings.current().bundle), Settings.current().frozen) == (3, True)


def test_a_ban_in_a_named_store_outranks_a_bundle(program, save, tmp_path):
    flags = save(configs := by_cost(program, 64, 128, 32))
    best = next(r for r in program.records() if r.config["BLOCK"] == 64)
    with Store(tmp_path / "team.db") as store:
        store.add([dataclasses.replace(best, status=Status.WRONG_RESULT, time_us=None)])
    assert doubled(program, configs, flags=flags | {"db": tmp_path / "team.db"}) == 128


def test_a_widened_answer_serves_only_on_request_or_from_a_bundle(program, save):
    def warps(**flags):
        doubled(program, configs, flags=flags)
        return used[-1]

    used = []
    cost, hook = lambda a: 100 / a["num_warps"], lambda a: used.append(a["num_warps"])
    configs = [program.config(cost, hook=hook, BLOCK=b, FAULT="") for b in (64, 128)]
    widened = save(configs, "widened.bundle", {"widen": True})
    assert [warps(frozen=True), warps(), warps(frozen=True, widen=True)] == [4, 4, 32]
    assert [warps(**widened), warps(**save(configs))] == [32, 4]


def on_a_host(tmp_path, *flags, **env):
    program = [sys.executable, str(ROOT / "tests/run/offline_host.py")]
    done = subprocess.run(
        [sys.executable, "-m", "gemmtune", "run", *map(str, flags), "--", *program],
        env=child_env(TMPDIR=str(tmp_path), **env),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


def test_binaries_and_launchers_are_built_on_one_host_only(tmp_path):
    run = functools.partial(on_a_host, tmp_path)
    path = tmp_path / "job.bundle"
    cold, _ = run("--save", path, TRITON_CACHE_DIR=str(tmp_path / "cache"), TRIAL="1")
    shown = json.loads(command("bundle", "show", path, "--json").output)
    assert [(row["target"], row["count"]) for row in shown["binaries"]] == [("cuda 90", 2)]
    nowhere = dict.fromkeys(("TRITON_CACHE_DIR", "XDG_DATA_HOME"), "/dev/null/home")
    warm, said = run("--bundle", path, CC="false", OTHER_CARD="1", **nowhere)
    assert (warm["binaries"], warm["compiled"]) == (cold["binaries"], [80])
    assert "binaries 2 of 2; passed over 0; compiled 1" in said


def test_a_binary_is_found_by_the_ptxas_in_force_and_by_no_other(tmp_path):
    from triton import knobs

    def run(cache, *flags, **env):
        # For a newer card, Triton 3.9 takes its ptxas from another variable.
        env |= {"ARCH": "80", "TRITON_CACHE_DIR": str(tmp_path / cache)}
        return on_a_host(tmp_path, *flags, **env)[0]

    for name in ("torchs", "another"):
        says = f'[ "$1" = --version ] && echo {name}'
        (tmp_path / name).write_text(f'#!/bin/sh\n{says}\nexec {knobs.nvidia.ptxas.path} "$@"\n')
        (tmp_path / name).chmod(0o755)
    path = tmp_path / "job.bundle"
    worker = run("a", "--save", path, TRITON_PTXAS_PATH=str(tmp_path / "torchs"))
    warm = run("b", "--bundle", path, LATE_PTXAS=str(tmp_path / "torchs"))
    assert (warm["binaries"], warm["compiled"]) == (worker["binaries"], [])
    assert run("c", "--bundle", path, LATE_PTXAS=str(tmp_path / "another"))["compiled"] == [80, 80]


def test_create_merges_files_stores_and_bundles_in_any_order(tmp_path):
    other = dataclasses.replace(OWN_TOOLCHAIN, kernel="other.softmax")
    records = [own_measurement(), own_measurement(device="a100"), own_measurement(toolchain=other)]
    write_results(tmp_path / "a.jsonl", records[:1])
    with Store(tmp_path / "b.db") as store:
        store.add(records[1:2])
    write_bundle(tmp_path / "c.bundle", records[::2], CODE)
    sources = [tmp_path / name for name in ("a.jsonl", "b.db", "c.bundle")]
    for name, order in (("one", sources), ("two", sources[::-1])):
        assert "3 answers" in command("bundle", "create", *order, "--out", tmp_path / name).output
    assert (tmp_path / "one").read_bytes() == (tmp_path / "two").read_bytes()
    merged = Bundle.verified(tmp_path / "one")
    assert merged.code().keys() == CODE.keys()
    assert [merged.records(Subject.of(r), r.toolchain) for r in records] == [[r] for r in records]
    command("bundle", "create", *sources, "--kernel", "other.", "--out", tmp_path / "part")
    shown = json.loads(command("bundle", "show", tmp_path / "part", "--json").output)
    assert ([a["kernel"] for a in shown["answers"]], shown["has_code"]) == ([other.kernel], False)


def test_any_cut_or_changed_byte_is_refused_by_name(tmp_path):
    write_bundle(path := tmp_path / "job.bundle", [own_measurement()], CODE)
    whole, draw = path.read_bytes(), random.Random(0)
    for at in (0, len(whole) - 1, *draw.sample(range(len(whole)), 100)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(InputError, match=r"job\.bundle: it is (cut short|not a bundle)"):
                Bundle.verified(path)


@pytest.mark.parametrize(
    "name", ["triton/../x", "triton/KEY/..", "triton/KEY/../../x", "/tmp/x", "triton/KEY/a\\b", "x"]
)
def test_no_entry_can_lead_out_of_its_folder(name, tmp_path):
    write_bundle(path := tmp_path / "job.bundle", [], {name: bytes})
    with pytest.raises(InputError, match="no bundle has an entry like"):
        Bundle.verified(path)


def test_an_oversized_or_newer_bundle_is_refused(tmp_path, monkeypatch):
    write_bundle(path := tmp_path / "job.bundle", [], {"triton/K/k.cubin": lambda: bytes(10**6)})
    for limit in ("MOST_BYTES", "MOST_ENTRY_BYTES", "MOST_UNPACKED_BYTES"):
        with monkeypatch.context() as patch:
            patch.setattr(bundles, limit, 1000)
            with pytest.raises(InputError, match=r"job\.bundle: .* is over the limit"):
                Bundle.verified(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("bundle.json", '{"format": 2}')
    with pytest.raises(NewerFormatError, match="upgrade gemmtune"):
        Bundle(path)


def test_a_url_is_fetched_once_and_only_with_its_digest(tmp_path):
    write_bundle(path := tmp_path / "job.bundle", [own_measurement()], {})
    digest, cache = hashlib.sha256(path.read_bytes()).hexdigest(), tmp_path / "cache"
    cache.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://user:secret@127.0.0.1:{server.server_port}/job.bundle"
        with pytest.raises(InputError, match=f"//127.* has another digest: {digest}"):
            fetched(f"{url}#sha256={'0' * 64}", cache)
        assert not any(cache.iterdir())
        first = fetched(f"{url}#sha256={digest}", cache)
        server.shutdown()
    assert fetched(f"{url}#sha256={digest}", cache) == first
    assert first.read_bytes() == path.read_bytes()
