"""Draws the README's picture from the demo's real output, on standard input. CONTRIBUTING.md has the command."""

import re
import sys
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

output = Text("$ stream-bandit demo --report demo.html\n" + sys.stdin.read().rstrip())
output.highlight_regex(r"(?m)^(\$|ad ) .*", "bold")
output.highlight_regex(r"a lift of \S+%", "bold green")

console = Console(record=True, width=92)
console.print(output)
svg = console.export_svg(title="stream-bandit", theme=MONOKAI)
# Without the web fonts, the picture needs no network.
Path(__file__).with_name("demo.svg").write_text(re.sub(r"@font-face \{.*?\}", "", svg, flags=re.DOTALL))
