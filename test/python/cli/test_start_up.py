"""Ctrl-C before a command has begun."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import cudnn_srelu

SCRIPT = "import sys\nfrom cudnn_srelu.cli import main\nsys.exit(main())\n"  # as installers write it


@pytest.fixture
def interrupted(tmp_path):
    """Runs Python beside a stand-in for torch, which gets the signal while it is being imported."""
    (tmp_path / "torch.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)\n")
    for name in ("cudnn-srelu", "own_program.py"):
        (tmp_path / name).write_text(SCRIPT)
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{Path(cudnn_srelu.__file__).parents[1]}"}

    def as_at_a_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    return lambda line: subprocess.run(
        [sys.executable, *line.split()],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        preexec_fn=as_at_a_terminal,
    )


@pytest.mark.parametrize(
    "line", ["./cudnn-srelu", "cudnn-srelu check -j 2", "-m cudnn_srelu.cli demo", "-X utf8 -mcudnn_srelu.cli"]
)
def test_the_command_prints_one_line(interrupted, line):
    done = interrupted(line)
    assert (done.returncode, done.stdout, done.stderr) == (130, "", "interrupted\n")


def test_another_program_that_imports_the_package_gets_its_exception(interrupted):
    assert interrupted("own_program.py cudnn-srelu").stderr.endswith("KeyboardInterrupt\n")


def test_a_running_command_gets_the_exception_too_so_that_it_can_clean_up(tmp_path):
    (tmp_path / "probe.py").write_text("import signal\nprint(signal.getsignal(signal.SIGINT).__name__)")
    done = subprocess.run(
        [sys.executable, "-m", "cudnn_srelu.cli", "run", tmp_path / "probe.py"],
        cwd=Path(cudnn_srelu.__file__).parents[1],
        capture_output=True,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert done.stdout == "default_int_handler\n", done.stderr
