"""vLLM and SGLang as engines. They run in processes of their own, and are asked over HTTP."""
