"""Pipelines are algorithms over graphs. They know no engine."""
