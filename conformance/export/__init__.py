"""Write a finding as a script or a test that needs only vLLM."""
