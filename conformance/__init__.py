"""A conformance suite and fuzzer for vLLM's per-request state.

The public interface is the command, the pytest options and the trace format. Every module in
this package is private, and may change in any release.
"""
