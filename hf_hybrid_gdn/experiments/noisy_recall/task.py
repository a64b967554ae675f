"""MAD's noisy in-context recall (Poli et al., 2024)."""

import torch
from torch import Tensor

NOISE_TOKENS, NOISE_SHARE = 16, 0.8


def check_task(vocab: int, length: int) -> None:
    if vocab % 2 or vocab <= NOISE_TOKENS:
        raise ValueError(
            f"`vocab` is {NOISE_TOKENS} noise tokens and as many keys as values, so even and larger: not {vocab}."
        )
    if length % 2 or length < 4:
        raise ValueError(f"`length` counts the tokens of two-token slots, so it is even and at least 4: not {length}.")


def noisy_recall(count: int, vocab: int, length: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Sequences [count, length] on the generator's device, and where they hold a value whose key came before.

    The ids are the keys, then the values, then the noise. A slot of two tokens is noise, or a key and its value.
    """
    check_task(vocab, length)
    keys, slots, device = (vocab - NOISE_TOKENS) // 2, length // 2, generator.device

    def integers(high: int, *shape: int) -> Tensor:
        return torch.randint(high, (count, *shape), generator=generator, device=device)

    key, places = integers(keys, slots), torch.arange(slots, device=device)
    is_pair = torch.rand(count, slots, generator=generator, device=device) >= NOISE_SHARE
    is_pair = (is_pair | (places == integers(slots - 1, 1))) & (places < slots - 1)
    first = key.new_full((count, keys), slots).scatter_reduce(1, key, places.where(is_pair, slots), "amin")
    key[:, -1] = torch.rand(count, keys, generator=generator, device=device).where(first < slots, -1).argmax(1)
    is_pair[:, -1] = True

    pairs = torch.stack([key, keys + integers(keys, keys).gather(1, key)], 2)
    tokens = pairs.where(is_pair[..., None], 2 * keys + integers(NOISE_TOKENS, slots, 2))
    repeated = is_pair & (first.gather(1, key) < places)
    return tokens.flatten(1), torch.stack([torch.zeros_like(repeated), repeated], 2).flatten(1)
