"""What each rank runs for test_distributed.py. It saves its results in the folder given."""

import os
import sys
from pathlib import Path
from unittest import mock

import torch
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from peft import get_peft_model
from safetensors.torch import save_model
from typer.testing import CliRunner

from hf_hybrid_gdn import HybridGDNForCausalLM, Recipe, lora_config
from hf_hybrid_gdn.cli import app
from hf_hybrid_gdn.convert.methods.pure import PureLayers
from tests import tiny
from tests.distill import runs

RECIPE = Recipe(
    steps=4, batch_size=2, sequence_length=48, held_out_tokens=96, polish_steps=3, polish_length=96, gate_steps=4
)
TEXT = [f"Text number {n}, " * n for n in range(1, 12)]
PURE, TOKENS = tiny.STUDENTS["pure"], tiny.STUDENTS["tokens"]
CASES = {
    "kl": {},
    "tied": {"tied": True, "gradient_checkpointing": True},
    "align": {"stage": "align", "tokens": True, "gradient_checkpointing": True},
    "memory": {"tokens": True},
    "lora": {"lora": True},
    "text": {"data": TEXT, "sequence_length": 32, "teacher_share": 0.5, "mixers_only": True},
}


def convert(**options):
    return HybridGDNForCausalLM.from_teacher(tiny.teacher(), recipe=RECIPE, progress=False, **options)


def train(folder, ranks, tokens=False, tied=False, lora=False, resume=None, **options):
    """Two steps on four rows each, with one or two ranks."""
    teacher = tiny.teacher(tie_word_embeddings=tied)
    model = runs.student(teacher=teacher, **TOKENS if tokens else PURE)
    torch.manual_seed(0)
    model = get_peft_model(model, lora_config(r=4)) if lora else model
    split = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4 // ranks, "max_steps": 2}
    trainer = runs.trainer(model, folder, teacher=teacher, **runs.SGD | split | {"max_grad_norm": 1.0} | options)
    trainer.train(resume)
    trainer.save_model(folder)
    return trainer


def allow_fsdp_on_the_cpu():
    """Accelerate turns FSDP on only for accelerators. All that it then does also works on gloo."""
    initialise = AcceleratorState.__init__

    def with_fsdp(self, *args, fsdp_plugin=None, **options):
        initialise(self, *args, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            self.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            self.fsdp_plugin = fsdp_plugin

    AcceleratorState.__init__ = with_fsdp


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    torch.distributed.barrier()


def main(out):
    rank = os.environ["RANK"]
    with mock.patch.object(PureLayers, "start_mixer", autospec=True, side_effect=PureLayers.start_mixer) as start:
        save_model(convert(**PURE), out / f"converted-{rank}.safetensors")
    (out / f"layers-{rank}").write_text(" ".join(str(call.args[2].index) for call in start.call_args_list))
    save_model(convert(**TOKENS), out / f"tokens-{rank}.safetensors")
    command("convert", out / "teacher", out / "student", "--keep", 0.25, "--steps", 2)
    distill = ("--tokens", 256, "--sequence-length", 32, "--batch-size", 2)
    command("distill", out / "student", out / "ddp-command", *distill)
    for name, options in CASES.items():
        train(out / f"ddp-{name}", 2, **options)

    allow_fsdp_on_the_cpu()
    for name, options in CASES.items():
        model = train(out / f"fsdp-{name}", 2, fsdp=True, **options).model
        assert all(isinstance(p, torch.distributed.tensor.DTensor) for p in model.parameters())
    saving = {"fsdp": True, "optim": "adamw_torch", "learning_rate": None, "save_strategy": "steps", "save_steps": 1}
    train(out / "fsdp-whole", 2, **saving)
    train(out / "fsdp-resumed", 2, resume=out / "fsdp-whole/checkpoint-1", **saving)
    os.environ |= {
        "ACCELERATE_USE_FSDP": "true",
        "FSDP_VERSION": "2",
        "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP",
    }
    command("distill", out / "student", out / "fsdp-command", *distill)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
