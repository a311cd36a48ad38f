"""Ctrl-C before a command has begun."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from cudnn_srelu.cli import entry_point


@pytest.fixture
def command(tmp_path):
    """Runs the entry point as it is installed, with what else the folder holds first on the path."""
    shutil.copy(entry_point.__file__, tmp_path / "cudnn_srelu_command.py")
    (tmp_path / "cudnn-srelu").write_text("import sys\nfrom cudnn_srelu_command import main\nsys.exit(main())\n")
    return lambda handler, *arguments: subprocess.run(
        [sys.executable, tmp_path / "cudnn-srelu", *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, handler),
    )


@pytest.mark.parametrize(
    ("handler", "status", "message"), [(signal.SIG_DFL, 130, "interrupted\n"), (signal.SIG_IGN, 1, "went on\n")]
)
def test_an_interrupt_while_torch_loads_prints_one_line_unless_it_is_ignored(
    command, tmp_path, handler, status, message
):
    (tmp_path / "torch.py").write_text("import signal, sys\nsignal.raise_signal(signal.SIGINT)\nsys.exit('went on')\n")
    done = command(handler, "check")
    assert (done.returncode, done.stdout, done.stderr) == (status, "", message)


def test_a_running_command_gets_the_exception_so_that_it_can_clean_up(command, tmp_path):
    (tmp_path / "probe.py").write_text("import signal\nprint(signal.getsignal(signal.SIGINT).__name__)")
    done = command(signal.SIG_DFL, "run", tmp_path / "probe.py")
    assert done.stdout == "default_int_handler\n", done.stderr
