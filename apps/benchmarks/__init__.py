"""Side-by-side runs against other engines. Not installed; see docs/performance.md."""
