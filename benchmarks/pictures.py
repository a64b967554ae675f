"""How close a vision-language student stays to its teacher on prompts with several pictures.

    python benchmarks/pictures.py STUDENT --out pictures.jsonl

The pictures are Matplotlib's sample photographs and this project's plots, none of which a calibration draws.
"""

import argparse
from pathlib import Path

import torch
from matplotlib import cbook
from PIL import Image
from rows import append_row
from transformers import AutoModelForImageTextToText, AutoProcessor

import hf_hybrid_gdn  # noqa: F401
from hf_hybrid_gdn.evaluation.cache_size import bytes_held

ROOT = Path(__file__).parents[1]
SAMPLES = ("grace_hopper.jpg", "Minduka_Present_Blue_Pack.png", "logo2.png")
PLOTS = ("benchmarks/results/recall/curves.png", "model_cards/granite/passage.png", "model_cards/granite/layers.png")
QUESTIONS = (
    "Can you describe these images?",
    "Is there a person in any of these? What are they wearing?",
    "What is the subject of image one? Answer in detail.",
    "Quote any words that appear in the images.",
    "Explain what the chart is about.",
    "Write a caption for every image.",
)


def albums():
    """Two sets of four. The first picture has left the window long before the question."""
    samples = [Image.open(cbook.get_sample_data(name)).convert("RGB") for name in SAMPLES]
    plots = [Image.open(ROOT / name).convert("RGB") for name in PLOTS]
    return [[samples[0], plots[0], samples[1], plots[2]], [plots[1], samples[2], samples[0], plots[2]]]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("student")
    parser.add_argument("--longest-edge", type=int, default=1024)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    student = AutoModelForImageTextToText.from_pretrained(arguments.student, dtype=dtype).to(device)
    name = student.config.teacher_name_or_path
    teacher = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype).to(device)
    processor = AutoProcessor.from_pretrained(arguments.student, size={"longest_edge": arguments.longest_edge})

    divergences, agreements, lengths, shares = [], [], [], []
    for pictures in albums():
        encoded = None
        for question in QUESTIONS:
            content = [*({"type": "image", "image": each} for each in pictures), {"type": "text", "text": question}]
            options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
            inputs = processor.apply_chat_template([{"role": "user", "content": content}], **options).to(device, dtype)
            # The student has the teacher's encoder, so one pass of it serves both.
            encoded = encoded or teacher.get_image_features(inputs["pixel_values"], inputs["pixel_attention_mask"])
            prompt = inputs["input_ids"]
            ids = teacher.generate(prompt, mm_encoder_outputs={"image": encoded}, max_new_tokens=96, do_sample=False)
            scored = {"logits_to_keep": ids.shape[1] - prompt.shape[1], "use_cache": True}
            ours, theirs = (
                model(ids[:, :-1], mm_encoder_outputs={"image": encoded}, **scored) for model in (student, teacher)
            )
            q, p = (output.logits[0].float().log_softmax(-1) for output in (ours, theirs))
            divergences += (p.exp() * (p - q)).sum(-1).tolist()
            agreements += (p.argmax(-1) == q.argmax(-1)).tolist()
            lengths.append(prompt.shape[1])
            shares.append(bytes_held(ours.cache) / bytes_held(theirs.cache))

    def mean(values):
        return round(sum(values) / len(values), 4)

    report = student.conversion_report
    row = {"teacher": name, "converted_on": report["device"], "conversion_seconds": round(report["seconds"]["total"])}
    row |= {"prompts": len(lengths), "prompt_tokens": mean(lengths), "answer_tokens": len(divergences)}
    row |= {"kl": mean(divergences), "agreement": mean(agreements), "cache_share": mean(shares)}
    append_row(arguments.out, row)


if __name__ == "__main__":
    main()
