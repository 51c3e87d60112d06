"""The tests that users run against their vLLM: `pytest --pyargs conformance.suite`."""
