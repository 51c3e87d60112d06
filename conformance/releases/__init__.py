"""An environment for each vLLM release."""
