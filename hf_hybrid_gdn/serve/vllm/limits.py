"""What the plug-in refuses at start-up, and why."""

from importlib.metadata import version

from transformers.utils import ADAPTER_CONFIG_NAME
from vllm.config import ModelConfig, VllmConfig

from ...model.cache.layer_types import borrowing_layers
from ...model.checkpoint.files import optional_file
from ...model.ops.token_wise.settings import BLOCK
from ..obstacles import vllm_obstacle
from .page_plan import FEWEST_TOKENS
from .teacher import hub_options, overrides

# The plug-in builds on vLLM's cache layout and its Transformers back end, which change between minor releases.
SUPPORTED_RELEASE = "0.35"
# These connectors move whole blocks, whatever is in them.
_OFFLOADING = ("OffloadingConnector", "SimpleCPUOffloadConnector")
_BY_RANK = ("sharded_state", "runai_streamer_sharded", "tensorizer")


def check_version() -> None:
    installed = version("vllm")
    if not installed.startswith(f"{SUPPORTED_RELEASE}."):
        raise ValueError(
            f"hf-hybrid-gdn supports vLLM {SUPPORTED_RELEASE}, and {installed} is installed. "
            'Run pip install "hf-hybrid-gdn[vllm]", or serve this student with `hybrid-gdn serve`.'
        )


def check_student(model: ModelConfig) -> None:
    config = model.hf_config
    if config.share_logits is None and "window" in overrides(model):
        raise ValueError(
            "`window` can be changed only in a token-wise student. Convert its teacher again, without `keep`."
        )
    if obstacle := vllm_obstacle(config):
        raise ValueError(f"vLLM cannot serve {model.model}: {obstacle}.")
    if optional_file(model.model, ADAPTER_CONFIG_NAME, hub_options(model)):
        raise ValueError(
            f"{model.model} holds an adapter beside the student, which vLLM would not apply. Move it to a folder of "
            "its own, for --enable-lora --lora-modules, or merge it with peft's merge_and_unload."
        )
    # vLLM sets what --hf-overrides gives after the configuration has checked itself.
    config.check_budget()


def _for_pure_layers(vllm_config: VllmConfig) -> dict[str, bool]:
    options = {
        "tensor parallelism": vllm_config.parallel_config.tensor_parallel_size > 1,
        "speculative decoding": vllm_config.speculative_config is not None,
        "--enable-lora": vllm_config.lora_config is not None,
        "quantised weights": vllm_config.model_config.quantization is not None,
    }
    advice = "that needs token-wise layers, and its are pure GDN. Convert its teacher again, without --keep"
    return {f"{option}: {advice}": is_set for option, is_set in options.items()}


def _for_token_wise_layers(vllm_config: VllmConfig) -> dict[str, bool]:
    config, ranks = vllm_config.model_config.hf_config, vllm_config.parallel_config.tensor_parallel_size
    heads, block = config.num_key_value_heads, min(BLOCK, config.window)
    drafting, lora, load_format = (
        vllm_config.speculative_config,
        vllm_config.lora_config,
        vllm_config.load_config.load_format,
    )
    draft = None if drafting is None else drafting.draft_model_config
    return {
        f"{ranks} tensor-parallel ranks: they must divide its {heads} key-value heads, or be a multiple of them": (
            heads % ranks != 0 and ranks % heads != 0
        ),
        "--fully-sharded-loras: its ranks hold each layer's heads in an order of their own. Leave that option out": (
            ranks > 1 and lora is not None and lora.fully_sharded_loras
        ),
        f"--load-format {load_format}: which heads a rank holds depends on the budget. Load the student's own files": (
            ranks > 1 and load_format in _BY_RANK
        ),
        f"so many drafts: they must be fewer than its block of {block}. Lower num_speculative_tokens": (
            vllm_config.num_speculative_tokens >= block
        ),
        "a draft model that has recurrent layers. Use one with attention alone, or n-grams": (
            draft not in (None, vllm_config.model_config) and draft.is_hybrid
        ),
    }


def _for_unusual_teachers(vllm_config: VllmConfig) -> dict[str, bool]:
    """Their own layers run as Transformers has them: whole, and a recurrent one on a part of a step at a time."""
    config, parallel = vllm_config.model_config.hf_config, vllm_config.parallel_config
    is_hybrid, borrows = bool(config.recurrent_layers), bool(borrowing_layers(config.teacher_config))
    is_split = parallel.tensor_parallel_size * parallel.pipeline_parallel_size > 1
    return {
        "tensor or pipeline parallelism: its teacher has recurrent layers, or shares keys. Use --data-parallel-size": (
            is_split and (is_hybrid or borrows)
        ),
        "weights in MXFP4, which vLLM's Transformers back end cannot read. Save it with memory_only=False": (
            "mxfp4" in (vllm_config.model_config.quantization or "")
        ),
        "speculative decoding: its teacher's recurrent layers cannot take a draft back. Leave that out": (
            is_hybrid and vllm_config.speculative_config is not None
        ),
        "--enable-lora: its teacher has recurrent layers. Merge the adapter with peft's merge_and_unload": (
            is_hybrid and vllm_config.lora_config is not None
        ),
    }


def _for_any_student(vllm_config: VllmConfig) -> dict[str, bool]:
    parallel, model, cache = vllm_config.parallel_config, vllm_config.model_config, vllm_config.cache_config
    dtype, transfer = str(model.dtype).removeprefix("torch."), vllm_config.kv_transfer_config
    connector = None if transfer is None else transfer.kv_connector
    return {
        "context parallelism: a recurrent state must take a sequence's tokens in order. Use --tensor-parallel-size": (
            max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1
        ),
        f"a cache in {cache.cache_dtype}: it rounds its own, to `cache_bits`. Give --kv-cache-dtype {dtype}, or none": (
            cache.cache_dtype not in ("auto", dtype)
        ),
        f"the connector {connector}, which moves a cache layer by layer. Offload it with --kv-offloading-size": (
            connector not in (None, *_OFFLOADING)
            or (cache.kv_offloading_size and cache.kv_offloading_backend != "native")
        ),
        f"a --block-size above {FEWEST_TOKENS}: its pages are fitted to its cache. Leave that option out": (
            cache.user_specified_block_size and cache.block_size > FEWEST_TOKENS
        ),
        "micro-batches: its layers take one batch a step. Leave out --enable-dbo": parallel.use_ubatching,
        "pooling: it only generates. Leave out --runner and --convert": model.runner_type != "generate",
    }


def check_options(vllm_config: VllmConfig) -> None:
    is_pure = vllm_config.model_config.hf_config.share_logits is None
    refusals = _for_any_student(vllm_config) | (_for_pure_layers if is_pure else _for_token_wise_layers)(vllm_config)
    refusals |= _for_unusual_teachers(vllm_config)
    for reason, applies in refusals.items():
        if applies:
            raise ValueError(f"vLLM cannot serve this student with {reason}.")
