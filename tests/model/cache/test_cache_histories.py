"""A cache is put through a random history, and must always give the logits of one plain pass over each row's text."""

import copy
import random

import pytest
import torch
from transformers import DynamicCache, StaticCache

from tests import tiny

_UNDOABLE = 3


class History:
    """A cache, with the tokens and the padding mask that it has been given."""

    def __init__(self, model, is_static, rng):
        self.model, self.is_static, self.rng = model, is_static, rng
        self.cache = StaticCache(model.config, 400) if is_static else DynamicCache(config=model.config)
        self.ids = self.mask = torch.zeros(2, 0, dtype=torch.long)
        self.is_recording = False

    def give(self, length, padded):
        ids = tiny.tokens(len(self.ids), length, self.rng.randrange(10**6))
        real = torch.tensor([[not padded or self.rng.random() < 0.6 for _ in row] for row in ids])
        self.ids, self.mask = torch.cat([self.ids, ids], 1), torch.cat([self.mask, real], 1)
        positions = (self.mask.cumsum(1) - 1).clamp_min(0)[:, -length:]
        logits = self.model(ids, attention_mask=self.mask, position_ids=positions, cache=self.cache).logits
        for row in filter(lambda row: real[row].any(), range(len(ids))):
            plain = self.model(self.ids[row, self.mask[row].bool()][None], use_cache=False).logits[0]
            tiny.close(logits[row, real[row]], plain[-int(real[row].sum()) :])

    def piece(self):
        self.give(self.rng.choice([1, 1, 2, 5, 11]), padded=False)

    def padded_piece(self):
        self.give(self.rng.choice([1, 3, 9]), padded=True)

    def take_rows(self, rows):
        self.ids, self.mask = self.ids[rows], self.mask[rows]

    def reorder(self):
        rows = torch.tensor(self.rng.choices(range(len(self.ids)), k=len(self.ids)))
        self.cache.reorder_cache(rows)
        self.take_rows(rows)

    def repeat_and_select(self):
        rows = torch.tensor(self.rng.sample(range(2 * len(self.ids)), 2))
        self.cache.batch_repeat_interleave(2)
        self.cache.batch_select_indices(rows)
        self.take_rows(rows // 2)

    def rejected_draft(self):
        if not self.is_recording:
            self.cache.activate_past_recording(recurrent_states_to_keep=_UNDOABLE)
            self.is_recording = True
        if self.rng.random() < 0.5:
            self.padded_piece()
        length = self.rng.choice([1, 3, 7])
        self.give(length, padded=False)
        if self.rng.random() < 0.5:
            self.reorder()
        count = self.rng.randint(0, min(length, _UNDOABLE))
        self.cache.crop(-count)
        self.ids, self.mask = (each[:, : each.shape[1] - count] for each in (self.ids, self.mask))

    def copy(self):
        self.cache = copy.deepcopy(self.cache)

    def reset(self):
        self.cache.reset()
        self.ids = self.mask = self.ids[:, :0]
        self.piece()

    def events(self):
        usual = [self.piece, self.padded_piece, self.padded_piece, self.reorder, self.copy, self.reset]
        return usual if self.is_static else [*usual, self.repeat_and_select, self.rejected_draft, self.rejected_draft]


@pytest.mark.parametrize("seed", range(12))
@torch.no_grad()
def test_any_history_equals_one_plain_pass(kind, seed):
    rng = random.Random(seed)
    history = History(tiny.hybrid(rng.choice(["GAG", "AG", "GG"]), **kind), seed % 4 == 0, rng)
    rng.choice([history.piece, history.padded_piece])()
    for _ in range(12):
        rng.choice(history.events())()
    history.piece()


@pytest.mark.parametrize("mask", [[1] * 9, [1, 1, 0, 1]], ids=["too far", "over a pad"])
@torch.no_grad()
def test_taking_back_more_than_was_recorded_is_refused(model, mask):
    cache = model(tiny.tokens(1, 6)).cache
    cache.activate_past_recording(recurrent_states_to_keep=_UNDOABLE)
    model(tiny.tokens(1, len(mask)), attention_mask=torch.tensor([[1] * 6 + mask]), cache=cache)
    if model.config.keep_tokens and len(mask) == 4:  # its drafts wait outside the cache, pads and all
        cache.crop(-4)
        ids = torch.cat([tiny.tokens(1, 6), tiny.tokens(1, 20)], 1)
        return tiny.close(model(ids[:, 6:], cache=cache).logits, model(ids).logits[:, 6:])
    with pytest.raises(ValueError, match="can take back"):
        cache.crop(-4)


@torch.no_grad()
def test_a_padded_turn_on_the_cache_of_prompt_lookup(model):
    options = {"max_new_tokens": 4, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    earlier = model.generate(tiny.tokens(1, 6).repeat(1, 4), prompt_lookup_num_tokens=3, **options)
    ids = torch.cat([earlier.sequences, torch.tensor([[0, 0, 0, 0, 7]])], 1)
    mask = torch.ones_like(ids)
    mask[:, -5:-1] = 0
    found = model.generate(ids, attention_mask=mask, cache=earlier.cache, **options)
    tiny.close(found.logits, model.generate(ids[mask.bool()][None], **options).logits)
