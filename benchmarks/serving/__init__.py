"""Throughput of vLLM's engine core over a modelled GPU. `make bench-serving` runs it."""
