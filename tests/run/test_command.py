"""`gemmtune run` leaves a program its status, signals, streams and start-up."""

import signal
import subprocess
import sys

import pytest

from tests.support import child_env, run_cli

NO_KERNEL = "gemmtune: this program called no Triton kernel that has several configs\n"


def python(code, **options):
    return run_cli("run", "--", sys.executable, "-c", code, **options)


def test_the_status_and_the_streams_pass_through():
    code = "import sys; print(input().upper()); print('note', file=sys.stderr); sys.exit(7)"
    done = python(code, input="abc\n")
    assert (done.returncode, done.stdout, done.stderr) == (7, "ABC\n", "note\n" + NO_KERNEL)


def test_signals_reach_the_program_and_its_death_shows():
    code = (
        "import signal, time; signal.signal(signal.SIGUSR1, lambda *_: print('got', flush=True));"
        "print('ready', flush=True); time.sleep(60)"
    )
    command = [sys.executable, "-m", "gemmtune", "run", "--", sys.executable, "-c", code]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=child_env()) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGUSR1)
        assert process.stdout.readline() == "got\n"
        process.terminate()
    assert process.returncode == -signal.SIGTERM
    assert run_cli("run", "sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE


def test_nothing_heavy_is_imported_and_another_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("THEIRS = True\n")
    code = (
        "import sys, sitecustomize; assert sitecustomize.THEIRS;"
        "assert not {'triton', 'torch', 'numpy', 'google', 'click'} & set(sys.modules)"
    )
    env = {"PYTHONPATH": f"{tmp_path}:{child_env()['PYTHONPATH']}"}
    assert python(code, env=env).stderr == NO_KERNEL


def test_a_warm_start_imports_nothing_of_a_trial():
    code = "import sys, gemmtune.tuner.run.choice; print(*sys.modules)"
    modules = python(code).stdout.split()
    assert "gemmtune.tuner.run.lookup" in modules
    assert [name for name in modules if "gpu.checking" in name or "run.trial" in name] == []


def test_an_unknown_triton_is_left_alone_with_one_warning(tmp_path):
    (tmp_path / "triton/runtime").mkdir(parents=True)
    (tmp_path / "triton/__init__.py").write_text("__version__ = '4.0.0'\n")
    (tmp_path / "triton/runtime/autotuner.py").write_text("class Autotuner: ...\n")
    code = (
        "from triton.runtime.autotuner import *; assert '__init_subclass__' not in vars(Autotuner)"
    )
    done = python(code, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (0, 1)
    assert "Triton 4.0.0" in done.stderr


def test_install_covers_kernels_that_were_imported_before_it(tmp_path):
    code = "from tests.run import kernels; import gemmtune; gemmtune.install(); kernels.plain()"
    env = child_env(TRITON_INTERPRET="1")
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert "tests.run.kernels.double" in done.stderr.splitlines()[-2]
    assert (tmp_path / "data/gemmtune/gemmtune.db").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["no-such-program"], "cannot run 'no-such-program'"),
        (["--db", "a.db", "--server", "http://127.0.0.1:1", "true"], "not both"),
        (["--frozen", "--retry", "true"], "frozen"),
        (["--strict", "true"], "--frozen"),
        (["--bundle", "train.py", "true"], "train.py: it is not a bundle"),
        (["--bundle", "http://127.0.0.1:1/a.bundle", "true"], "needs its digest"),
        (["--save", "train.py", "true"], "would be lost"),
        (["--save", "no/such/a.bundle", "true"], "cannot write"),
        (["--server", "nowhere", "true"], "http://"),
        (["--out", "no/such/folder", "true"], "cannot write"),
        (["--out", "train.py", "true"], "not a results file"),
        (["--compile-timeout", "nan", "true"], "positive"),
    ],
)
def test_bad_usage_is_one_line_and_status_2(arguments, cause, tmp_path):
    (tmp_path / "train.py").write_text("import torch\n")
    done = run_cli("run", *arguments, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert cause in done.stderr


def test_under_an_unknown_triton_a_frozen_run_tunes_nothing_and_a_strict_one_ends(tmp_path):
    (tmp_path / "triton/runtime").mkdir(parents=True)
    (tmp_path / "triton/__init__.py").write_text("__version__ = '4.0.0'\n")
    tuner = "class Autotuner:\n    def prune_configs(self, kwargs): return [1, 2]\n"
    (tmp_path / "triton/runtime/autotuner.py").write_text(tuner)
    code = "from triton.runtime.autotuner import *; print(Autotuner().prune_configs({}))"
    in_thread = f"import threading; threading.Thread(target=exec, args=[{code!r}]).start()"

    def run(code, *flags):
        done = run_cli("run", "--frozen", *flags, "--", sys.executable, "-c", code, cwd=tmp_path)
        return done.returncode, done.stdout, "Triton 4.0.0" in done.stderr

    assert run(code) == (0, "[1]\n", True)
    assert run(code, "--strict") == run(in_thread, "--strict") == (1, "", True)


def test_a_bundle_that_cannot_be_saved_fails_the_run(tmp_path):
    (tmp_path / "out").mkdir()
    code = (
        "import os, sys; from gemmtune.tuner.run import saving; os.rmdir('out');"
        "saving.note_files('KEY', {'stub.so': os.__file__})"
    )
    done = run_cli("run", "--save", "out/a.bundle", "--", sys.executable, "-c", code, cwd=tmp_path)
    assert (done.returncode, "no bundle was saved" in done.stderr) == (2, True)
