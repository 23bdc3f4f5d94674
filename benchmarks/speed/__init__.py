"""Speed and memory, beside hand-built stacks. docs/performance.md has the method and the current figures."""
