"""Vision-language students in vLLM's own engine."""

import importlib.util

import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

from tests import families, tiny
from tests.serve import engine
from tests.serve.engine import TOLERANCE, greedy, running

if importlib.util.find_spec("vllm") is None:
    pytest.skip("needs vLLM", allow_module_level=True)
engine.prepare_this_process()
pytestmark = pytest.mark.thorough
TEXT = "Here is {0} and, some way on in the text, {0}. Say which of the two is the darker one."
QWEN_TOKENS = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
QWEN_TOKENS |= {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}


@torch.no_grad()
def check(folder, processor, placeholder, memory_only=False, **options):
    """The student of the teacher in `folder` answers as in Transformers, and a second picture changes the answer."""
    student = families.student(
        folder / "teacher", device="cpu", calibration=tiny.tokens(4, 256), **engine.KINDS["tokens"]
    )
    student.save_pretrained(folder / "student", memory_only=memory_only)
    text = TEXT.format(placeholder)
    # Not plain, so that a picture's tokens differ from one another.
    first = Image.merge("RGB", [Image.linear_gradient("L").resize((32, 32)).rotate(turn) for turn in (0, 90, 180)])
    pairs = [[first, second] for second in (first.rotate(90), Image.new("RGB", (32, 32), "white"))]
    with running(str(folder / "student"), limit_mm_per_prompt={"image": 2, "video": 0}, **options) as llm:
        results = llm.generate([{"prompt": text, "multi_modal_data": {"image": pair}} for pair in pairs], greedy(6))

    sums = []
    for pair, result in zip(pairs, results, strict=True):
        (answer,), inputs = result.outputs, dict(processor(text=text, images=pair, return_tensors="pt"))
        assert inputs.pop("input_ids").tolist() == [result.prompt_token_ids]
        del inputs["attention_mask"]
        inputs |= {name: F.pad(x, (0, 6)) for name, x in inputs.items() if name.endswith("token_type_ids")}
        ids = torch.tensor([[*result.prompt_token_ids, *answer.token_ids]])
        logits = student(ids, **inputs, use_cache=False).logits[0, -7:-1]
        sums.append(logits.log_softmax(-1)[range(6), answer.token_ids].sum().item())
        assert answer.cumulative_logprob == pytest.approx(sums[-1], abs=TOLERANCE)
    assert abs(sums[0] - sums[1]) > 5 * TOLERANCE


@pytest.mark.parametrize("memory_only", [False, True])
def test_smolvlm(memory_only, tmp_path):
    check(tmp_path, families.save_teacher_with_processor(tmp_path / "teacher"), "<image>", memory_only)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_qwen_with_its_three_axes_of_positions(family, tmp_path):
    pytest.importorskip("torchvision", reason="its processor needs torchvision")
    tokenizer, sizes = tiny.tokenizer(), {"patch_size": 2, "size": {"shortest_edge": 64, "longest_edge": 256}}
    tokenizer.add_special_tokens({"additional_special_tokens": list(QWEN_TOKENS.values())})
    pictures, videos = transformers.Qwen2VLImageProcessor(**sizes), transformers.Qwen3VLVideoProcessor(**sizes)
    placeholder = "{vision_start}{image}{vision_end}".format(**QWEN_TOKENS)
    template = families.PICTURE_TEMPLATE.replace("<image>", placeholder)
    processor = transformers.Qwen3VLProcessor(pictures, tokenizer, videos, chat_template=template)

    fields = families.VISION_LANGUAGE["qwen3_vl"]
    text, vision = fields["text_config"] | {"vocab_size": len(tokenizer)}, dict(fields["vision_config"])
    if family == "qwen3_5":
        text |= families.HYBRIDS["qwen3_5_text"]
        del vision["deepstack_visual_indexes"]
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in QWEN_TOKENS.items()}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision, **ids)
    tiny.scramble(transformers.AutoModelForImageTextToText.from_config(config), 0).save_pretrained(tmp_path / "teacher")
    processor.save_pretrained(tmp_path / "teacher")
    check(tmp_path, processor, placeholder)


@pytest.mark.gpu
def test_gemma_3_sees_each_picture_whole(tmp_path):
    special = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tiny.tokenizer().save_pretrained(tmp_path / "words")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "words", extra_special_tokens=special)
    pictures = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    template = families.PICTURE_TEMPLATE.replace("<image>", special["boi_token"])
    processor = transformers.Gemma3Processor(pictures, tokenizer, chat_template=template, image_seq_length=16)

    fields = families.VISION_LANGUAGE["gemma3"]
    text = fields["text_config"] | engine.SHAPE | {"vocab_size": len(tokenizer), "sliding_window": 24}
    ids = {f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in special.items()}
    vision = fields["vision_config"] | {"patch_size": 8}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=16, **ids)
    tiny.scramble(transformers.AutoModelForImageTextToText.from_config(config), 0).save_pretrained(tmp_path / "teacher")
    processor.save_pretrained(tmp_path / "teacher")
    # A step ends inside a picture, unless that is prevented.
    check(tmp_path, processor, special["boi_token"], max_num_batched_tokens=24)
