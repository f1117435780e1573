"""A model behind `vllm serve`, reached over HTTP."""
