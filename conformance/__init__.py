"""A conformance suite and fuzzer for vLLM's per-request state.

The public interface is the command, the pytest options, the file formats and `conformance.api`.
Every other module in this package is private, and may change in any release.
"""
