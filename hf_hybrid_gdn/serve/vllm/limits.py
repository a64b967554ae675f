"""What the plug-in refuses at start-up, and why."""

from importlib.metadata import version

from vllm.config import VllmConfig

from ...model import HybridGDNConfig
from ...model.modeling_hybrid_gdn import mixer_class

# The plug-in builds on vLLM's cache layout and its Transformers back end, which change between minor releases.
SUPPORTED_RELEASE = "0.35"


def check_version() -> None:
    installed = version("vllm")
    if not installed.startswith(f"{SUPPORTED_RELEASE}."):
        raise ValueError(
            f"hf-hybrid-gdn supports vLLM {SUPPORTED_RELEASE}, and {installed} is installed. "
            'Run pip install "hf-hybrid-gdn[vllm]", or serve this student with `hybrid-gdn serve`.'
        )


def check_student(config: HybridGDNConfig) -> None:
    if mixer_class(config).page_layout(config) is None:
        raise ValueError(
            "vLLM cannot serve a student with token-wise layers. Serve it with `hybrid-gdn serve`, or convert its "
            "teacher with --keep 0.25, for pure GDN layers."
        )


def check_options(vllm_config: VllmConfig) -> None:
    parallel, model = vllm_config.parallel_config, vllm_config.model_config
    splits_context = max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1
    refusals = (
        (
            parallel.tensor_parallel_size > 1,
            "tensor parallelism: its layers keep uneven counts of heads, which do not divide among devices. "
            "Use --pipeline-parallel-size or --data-parallel-size",
        ),
        (
            splits_context,
            "context parallelism: a recurrent state must take a sequence's tokens in order. Use --data-parallel-size",
        ),
        (
            vllm_config.speculative_config is not None,
            "speculative decoding: a rejected token cannot be taken out of its memory. Leave out --speculative-config",
        ),
        (
            vllm_config.lora_config is not None,
            "--enable-lora: adapters may change layers that vLLM does not know. "
            "Merge the adapter first, with peft's merge_and_unload",
        ),
        (
            model.quantization is not None,
            "quantised weights: its GDN layers are not vLLM's. Serve it in half precision, without --quantization",
        ),
        (
            vllm_config.cache_config.cache_dtype != "auto",
            "--kv-cache-dtype: its windows and states are not quantised. Leave that option out",
        ),
        (
            vllm_config.kv_transfer_config is not None or vllm_config.cache_config.kv_offloading_size is not None,
            "a cache that is transferred or offloaded: connectors expect one cache a layer. Leave those options out",
        ),
        (parallel.use_ubatching, "micro-batches: its layers take one batch a step. Leave out --enable-dbo"),
        (model.runner_type != "generate", "pooling: it only generates. Leave out --runner and --convert"),
    )
    for applies, reason in refusals:
        if applies:
            raise ValueError(f"vLLM cannot serve a hybrid GDN student with {reason}.")
