import sys
from textwrap import dedent
from uuid import uuid4

import pytest

from tests.cli.conftest import cli
from tests.simulated.conftest import logs

__all__ = ["cli", "logs"]


@pytest.fixture
def module_of(tmp_path, monkeypatch):
    """Writes a module into the working directory, and returns its name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    names = []

    def write(source, name=None):
        names.append(name or f"own_{uuid4().hex}")
        header = "import numpy as np\nfrom stream_bandit import Policy\n"
        (tmp_path / f"{names[-1]}.py").write_text(header + dedent(source))
        return names[-1]

    yield write
    for name in names:
        sys.modules.pop(name, None)
