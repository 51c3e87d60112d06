"""Write a finding as a Python script that needs only vLLM."""
