"""The estimate by which the polish chooses its plan, against what autograd really holds."""

import pytest
import torch

from hf_hybrid_gdn.convert.align.relaxation import RelaxedMixer, SoftChoice
from hf_hybrid_gdn.convert.budget import end_to_end_bytes
from hf_hybrid_gdn.convert.end_to_end import EndToEnd, stand_in
from hf_hybrid_gdn.teachers.teacher import Teacher
from hf_hybrid_gdn.teachers.wrapping import hybrid_config
from tests import tiny

LENGTH = 1024


def bytes_saved_for_backward(function):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        function()
    return sum(storage.nbytes() for storage in storages.values())


@pytest.mark.parametrize("heads", [1, 4], ids=["grouped", "ungrouped"])
def test_a_polished_block_holds_no_more_than_was_planned(heads):
    shape = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 512, "max_position_embeddings": LENGTH}
    model = tiny.teacher(num_hidden_layers=1, num_key_value_heads=heads, **shape).requires_grad_(False)
    teacher = Teacher(model, torch.device("cpu"), torch.bfloat16)
    size = {"share_logits": [[0.0] * heads], "keep_tokens": 0.25, "cache_bits": 4, "window": 256}
    config = hybrid_config(teacher.source_config, [0], **size)
    mixer = tiny.scramble(RelaxedMixer.for_attention(config, 0, teacher.attention(0)).float(), 0)
    SoftChoice([mixer], torch.empty(0), 0.25, True, torch.Generator()).draw()
    (block,) = EndToEnd(teacher, recompute=False).blocks
    inputs = teacher.embed(tiny.tokens(1, LENGTH)).requires_grad_()

    held = bytes_saved_for_backward(lambda: block(inputs, stand_in(block, mixer)))
    planned = end_to_end_bytes(config, 0, LENGTH)["recompute"] - end_to_end_bytes(config, 0, 0)["recompute"]
    assert 0.7 * planned < held < planned
