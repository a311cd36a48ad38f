import pytest
import torch

from cudnn_srelu.cli import main


@pytest.fixture
def command(request, capsys, monkeypatch):
    """Runs `cudnn-srelu quantize`, and returns its status, its output and its errors."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run(*arguments):
        capsys.readouterr()
        return main(["quantize", *map(str, arguments)]), *capsys.readouterr()

    return run
