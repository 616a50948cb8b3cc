"""Runs the launchers without a GPU, compiling each kernel instead of launching it, and prints what each one needs.

Usage: python -m tests.ops.compile_kernels CAPABILITY SHARED_MEMORY HEAD_SIZE
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from fewkeys.ops.tiles import Draw, ProbeSets, Tiles
from fewkeys.ops.triton import launch, selection
from fewkeys.ops.triton.attention import attend_triton, attend_triton_backward
from fewkeys.ops.triton.mix import mix_triton
from fewkeys.ops.triton.probe import probe_triton
from fewkeys.ops.triton.rotary import rotate_triton
from fewkeys.ops.triton.sampled import attend_sampled_triton
from fewkeys.ops.triton.selection import _select_by_scores, select_triton
from fewkeys.ops.triton.threshold_topk import threshold_topk
from fewkeys.ops.types import AttentionParams, Blocks, Partial, ScoringHeads, Span, TopK


class AbsentGPU:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = self.get_current_stream = lambda *_: 0


def call_every_kernel(head_size):
    q, k = (torch.zeros(1, heads, 4096, head_size, dtype=torch.bfloat16) for heads in (8, 2))
    span = Span(torch.zeros(1, 1), torch.arange(1, 4097)[None])
    ids = torch.zeros(1, 2, 4096, 16, dtype=torch.int32)
    for blocks in (None, Blocks(ids[..., :4], 64), Blocks(ids, 1)):
        params = AttentionParams(span, 1.0, only=blocks)
        result = attend_triton(q, k, k, params)
        attend_triton_backward(q, k, k, params, result, result)
    attend_triton(q[:, :, :1], k, k, AttentionParams(span.part(slice(1), slice(1)), 1.0, skip=Blocks(ids[:, :, :1], 4)))
    select_triton([ScoringHeads(q, k, span, lse=result.lse)], TopK(span, 13, lists=2, pool=4), 1.0)
    select_triton([ScoringHeads(q, k, span, lse=result.lse)], TopK(span, 16, lists=1), 1.0)
    _select_by_scores([ScoringHeads(q, k, span, lse=result.lse)], TopK(span, 13, lists=1, pool=4), 1.0, log=True)
    step = ScoringHeads(q[:, :, :1], k, span.part(slice(1), slice(1)))
    select_triton([step._replace(offset=ids[0, 0, :1, :1]), step], TopK(step.span, 16, lists=1), 1.0)
    threshold_topk(q, k, span, q.new_empty(1, 8, 4096, 128, dtype=torch.int32))
    rotate_triton(q, k[:, :1], k[:, :1])
    mix_triton([q, q], torch.ones(2, 1, 1, 1))
    tiles, scores = Tiles(q[0, :, 2048:], k[0], k[0]), torch.zeros(2, 16, 4096)
    probe_triton(tiles, ProbeSets(torch.zeros(2, 16, 4, 64, dtype=torch.long), scores[..., :4] == 0), scores, 1.0)
    attend_sampled_triton(tiles, scores, Draw(0.02, 0), tiles.q, 1.0)


def call_the_largest_tiles():
    """Float32, the widest heads, a large group, and a mask."""
    q, k = torch.zeros(1, 32, 64, 256), torch.zeros(1, 1, 64, 256)
    skip = Blocks(torch.zeros(1, 1, 64, 1, dtype=torch.int32), 1)
    result = Partial(q, q[..., 0])
    attend_triton_backward(
        q, k, k, AttentionParams(Span(torch.zeros(1, 1), torch.ones(1, 64)), 1.0, skip=skip), result, result
    )


def main(capability, shared_memory, head_size):
    triton.runtime.driver.set_active(AbsentGPU(capability))
    launch.device_of = lambda _: launch.Device(132, shared_memory)
    launch.compile_empty_kernel(-1)  # a negative index selects no GPU
    selection._any = lambda _: False  # no kernel has filled the flags
    needs, run = {}, JITFunction.run

    def compile_only(kernel, *args, warmup, **kwargs):
        compiled = run(kernel, *args, warmup=True, **kwargs)
        assert compiled.asm["cubin"]
        needs[compiled.name] = max(needs.get(compiled.name, 0), compiled.metadata.shared)

    JITFunction.run = compile_only
    call_every_kernel(head_size)
    if not launch.device_of(None).is_hopper:
        call_the_largest_tiles()
    print(json.dumps(needs))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
