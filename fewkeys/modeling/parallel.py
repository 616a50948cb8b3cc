"""Tensor parallelism. transformers shards the linear layers, so each process attends with its own run of KV heads."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..ops.backends import load_backend
from ..ops.primitives import Primitives
from ..ops.quantization import dequantize
from ..ops.types import EMPTY, ScoringHeads, TopK, accumulation_dtype

_FEW_QUERIES = 16  # a step's, or a draft's
_MLP_PLAN = {"gate_proj": "colwise", "up_proj": "colwise", "down_proj": "rowwise"}
_ATTENTION_PLAN = {"q_proj": "colwise", "k_proj": "colwise", "v_proj": "colwise", "o_proj": "rowwise"}


class HeadShard(NamedTuple):
    """This process's equal share of a layer's heads."""

    mesh: Any  # its first dimension splits the heads

    @property
    def rank(self) -> int:
        return self.mesh.get_local_rank(0)

    def own(self, by_head: Tensor) -> Tensor:
        """Of a tensor whose first dimension covers all heads."""
        return by_head.chunk(self.mesh.size(0))[self.rank]

    def gather(self, x: Tensor, dim: int = 1) -> Tensor:
        """Every process's heads along `dim`, without a gradient."""
        x = x.detach().contiguous()
        parts = [torch.empty_like(x) for _ in range(self.mesh.size(0))]
        dist.all_gather(parts, x, self.mesh.get_group(0))
        return torch.cat(parts, dim)

    def sum(self, x: Tensor) -> Tensor:
        dist.all_reduce(x := x.clone(memory_format=torch.contiguous_format), group=self.mesh.get_group(0))
        return x

    def sum_gradients(self, attention: nn.Module, _: Any) -> None:
        """A pre-hook, since loading replaces the weights. One that every process holds gets only its own heads' part.

        transformers' style for that misses a bare parameter in 5.17, and sums accumulated gradients again.
        """
        if torch.is_grad_enabled():
            parts = (part for name, part in attention.named_children() if name not in _ATTENTION_PLAN)
            for weight in (weight for part in parts for weight in part.parameters()):
                if weight.requires_grad and not (hasattr(weight, "placements") or hasattr(weight, "sum_hook")):
                    vars(weight)["sum_hook"] = weight.register_hook(self.sum)


class AllHeads(Primitives):
    """Selects one list, (B, 1, T, k), by probabilities that are summed over every process's heads."""

    def __init__(self, ops: Primitives, shard: HeadShard) -> None:
        self.backend, self.scale, self.dropout, self.shard = ops.backend, ops.scale, ops.dropout, shard

    def select(self, scorers: list[ScoringHeads], topk: TopK) -> Tensor:
        """Many queries exchange their keys, and a few their scores, which are then fewer."""
        (scorer,), gather = scorers, self.shard.gather
        q, k, span = scorer.q.detach(), scorer.k.detach(), scorer.span
        if not 0 < topk.count < k.shape[2]:  # no score is needed
            return super().select(scorers, topk)
        if q.shape[2] > _FEW_QUERIES:
            return super().select([ScoringHeads(gather(q), gather(k), span)], topk)
        dtype, slots = accumulation_dtype(q.dtype), torch.arange(k.shape[2], device=k.device)
        with torch.autocast(q.device.type, enabled=False):
            logits = q.to(dtype).reshape(*k.shape[:2], -1, q.shape[3]) @ dequantize(k, q.dtype).to(dtype).mT
        logits = (logits * self.scale).view(*q.shape[:3], -1).where(span.covers(slots), EMPTY)
        scores = gather(logits.log_softmax(3).logsumexp(1, keepdim=True)).logsumexp(1, keepdim=True)
        best, picks = scores.where(topk.candidates.covers(slots), -torch.inf).sort(dim=3, descending=True, stable=True)
        return picks.where(best > -torch.inf, -1)[..., : topk.count].int()

    @torch.compiler.disable
    def _select_by_codes(self, scorer: ScoringHeads, codes: Tensor, topk: TopK, sample: Tensor) -> Tensor:
        select: Any = load_backend(self.backend).approximate_select
        return select(scorer, codes, topk, sample, self.scale, self.shard.gather)


def stock_head_shard(attention: nn.Module, q: Tensor, k: Tensor, value_size: int) -> HeadShard | None:
    """None where every process attends with all heads, as in the families whose plan gathers the projections."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    # Only the output projection is split by its inputs, which are the heads' outputs.
    sharded: list[Any] = [weight for weight in attention.parameters() if hasattr(weight, "placements")]
    output = next((weight for weight in sharded if getattr(weight.placements[0], "dim", 0) in (1, -1)), None)
    if output is None or output.shape[1] == (width := q.shape[1] * value_size):
        return None
    size, group = output.device_mesh.size(0), getattr(attention, "num_key_value_groups", 1)
    if output.shape[1] != width * size or q.shape[1] < group * k.shape[1]:
        raise ValueError(
            f"Sparse attention picks keys for all queries of a KV head together, but {size} processes do not split "
            "this model's KV heads evenly. Use a number of processes that divides them."
        )
    return HeadShard(output.device_mesh)


class TensorParallelModel:
    """The plan of our own classes. What cannot be split evenly stays whole in every process."""

    def init_parallel_plans(self: Any) -> None:
        super().init_parallel_plans()  # type: ignore[misc]
        if self.base_model is self:
            self._tp_plan |= _backbone_plan(self)
        elif "model.embed_tokens" in self._tp_plan and self.can_generate():
            self._tp_plan["lm_head"] = "colwise_gather_output"

    @classmethod
    def maybe_distribute_model(cls, model: Any, *args: Any) -> Any:
        def attention_plan() -> dict[str, str]:
            return {name: style for name, style in model._tp_plan.items() if ".self_attn" in name}

        ours = attention_plan()
        model = super().maybe_distribute_model(model, *args)  # type: ignore[misc]
        if (model._tp_size or 1) > 1 and (applied := attention_plan()):
            if applied != ours:
                raise ValueError(f'{model.config.mechanism} attention takes no tp_plan of your own. Pass "auto".')
            mesh = model._device_mesh
            for layer in model.base_model.layers:
                layer.shard = HeadShard(mesh["tp"] if mesh.ndim > 1 else mesh)
                layer.self_attn.register_forward_pre_hook(layer.shard.sum_gradients)
        return model


def _backbone_plan(model: Any) -> dict[str, str]:
    config, plan = model.config, {}
    size = getattr(getattr(config, "distributed_config", None), "tp_size", None) or 1
    if config.vocab_size % size == 0:
        plan["embed_tokens"] = "embedding_rowwise"
    if config.intermediate_size % size == 0:
        plan |= {f"layers.*.mlp.{name}": style for name, style in _MLP_PLAN.items()}
    if model.splits_by_head and config.num_key_value_heads % size == 0:
        plan |= {f"layers.*.self_attn.{name}": style for name, style in _ATTENTION_PLAN.items()}
        if any(isinstance(getattr(layer.self_attn, "branch_gate", None), nn.Linear) for layer in model.layers):
            plan["layers.*.self_attn.branch_gate"] = "colwise"  # its outputs are ordered by head
    return plan
