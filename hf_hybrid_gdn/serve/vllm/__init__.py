"""The vLLM plug-in. Only vLLM imports it, through the entry point in `hf_hybrid_gdn_vllm`."""
