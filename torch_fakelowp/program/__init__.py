"""Traces a fused module's own code, rewrites the graph, and runs it in C++.

docs/architecture.md follows a call through these files.
"""
