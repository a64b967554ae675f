"""Compiles the token-wise kernels for a GPU that is not there, and prints the shared memory that each needs.

python -m tests.model.ops.compile_for CAPABILITY SHARED_MEMORY HEAD_SIZE BITS
"""

import json
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from hf_hybrid_gdn.model.ops.token_wise.kernels import launch
from hf_hybrid_gdn.model.ops.token_wise.pools import Pools, Spans
from tests.model.ops.token_wise_cases import Case, with_kernels


def compiled_kernels(capability, shared_memory, case, dtype):
    driver = mock.Mock(get_current_device=lambda: 0, get_current_target=lambda: GPUTarget("cuda", capability, 32))
    triton.runtime.driver.set_active(driver)
    compiled, run = {}, triton.JITFunction.run

    def compile_only(kernel, *arguments, grid, warmup, **options):
        result = run(kernel, *arguments, grid=grid, warmup=True, **options)
        compiled[result.hash] = result

    pools, mixer = Pools.empty(1, case.settings, dtype, "cpu"), case.mixer(dtype)
    hardware = mock.patch.object(launch, "hardware", lambda _: launch.Hardware(100, shared_memory, has_ptx=True))
    with hardware, mock.patch.object(triton.JITFunction, "run", compile_only):
        for length in (600, 1):
            spans = Spans(*torch.tensor([[0], [600], [length]]))
            with_kernels(mixer, case.tokens(length, dtype, 0), pools, spans, case.settings)
    return list(compiled.values())


if __name__ == "__main__":
    capability, shared_memory, size, bits = map(int, sys.argv[1:])
    case = Case(size, groups=4, window=256, counts=(3, 100), bits=bits)
    kernels = compiled_kernels(capability, shared_memory, case, torch.bfloat16 if capability >= 80 else torch.float16)
    print(json.dumps([(kernel.name, kernel.metadata.shared) for kernel in kernels]))
