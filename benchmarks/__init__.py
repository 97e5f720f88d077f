"""Benchmarks that need a corpus or an engine. docs/benchmarks.md has their commands."""
