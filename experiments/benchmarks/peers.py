"""The peer implementations of RoBERTa, ELECTRA and MC-BERT, built from Transformers' modules."""

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from mcbert_ray.model.architecture import Architecture
from mcbert_ray.objectives.batch import PretrainBatch
from mcbert_ray.objectives.setup import Setup
from mcbert_ray.ops import IGNORE_INDEX
from mcbert_ray.pretrain.plan import PretrainPlan


def _create_config(architecture: Architecture, setup: Setup) -> dict[str, object]:
    return {
        "vocab_size": architecture.vocab_size,
        "hidden_size": architecture.width,
        "num_hidden_layers": architecture.layers,
        "num_attention_heads": architecture.heads,
        "intermediate_size": architecture.ffn,
        "max_position_embeddings": setup.length,
        "pad_token_id": setup.vocabulary.pad,
    }


class MaskedLM(nn.Module):
    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.setup = setup
        self.model = transformers.BertForMaskedLM(
            transformers.BertConfig(**_create_config(setup.main, setup))
        )
        # RoBERTa has no token type embedding, which would act as a bias and change the early loss.
        self.model.bert.embeddings.token_type_embeddings.requires_grad_(False).weight.zero_()

    def forward(self, input_ids: Tensor, attention_mask: Tensor, is_masked: Tensor) -> Tensor:
        uniform_noise = torch.rand(input_ids.shape, device=input_ids.device)
        random_ids = torch.randint_like(
            input_ids, len(self.setup.vocabulary.special), self.setup.vocabulary.size
        )
        replacement_ids = torch.where(uniform_noise < 0.8, self.setup.vocabulary.mask, random_ids)
        masked_ids = replacement_ids.where(is_masked & (uniform_noise < 0.9), input_ids)
        return self.model(
            masked_ids, attention_mask=attention_mask, labels=input_ids.where(is_masked, IGNORE_INDEX)
        ).loss


class Electra(nn.Module):
    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.setup = setup
        main_config, controller_config = (
            transformers.ElectraConfig(
                **_create_config(architecture, setup), embedding_size=setup.main.embedding_size
            )
            for architecture in (setup.main, setup.controller)
        )
        self.controller = transformers.ElectraForMaskedLM(controller_config)
        self.main = transformers.ElectraForPreTraining(main_config)
        self.main.set_input_embeddings(self.controller.get_input_embeddings())

    def corrupt_tokens(
        self, input_ids: Tensor, attention_mask: Tensor, is_masked: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the controller's MLM loss, the corrupted ids, and the controller's logits.

        The logits are [row_count, length, vocab_size]. The arguments and the corrupted ids are
        [row_count, length].
        """
        masked_ids = input_ids.masked_fill(is_masked, self.setup.vocabulary.mask)
        controller_output = self.controller(
            masked_ids, attention_mask=attention_mask, labels=input_ids.where(is_masked, IGNORE_INDEX)
        )
        logits = controller_output.logits.detach()
        sampled_ids = torch.multinomial(logits[is_masked].float().softmax(-1), 1)
        return controller_output.loss, input_ids.masked_scatter(is_masked, sampled_ids), logits

    def forward(self, input_ids: Tensor, attention_mask: Tensor, is_masked: Tensor) -> Tensor:
        mlm_loss, corrupted_ids, _ = self.corrupt_tokens(input_ids, attention_mask, is_masked)
        return (
            mlm_loss
            + 50
            * self.main(corrupted_ids, attention_mask=attention_mask, labels=corrupted_ids != input_ids).loss
        )


class McBert(Electra):
    """MC-BERT with negatives sampled with replacement, which is cheaper than the paper's sampling."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        width = setup.main.width
        self.main = self.main.electra
        self.head = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width))

    def forward(self, input_ids: Tensor, attention_mask: Tensor, is_masked: Tensor) -> Tensor:
        mlm_loss, corrupted_ids, logits = self.corrupt_tokens(input_ids, attention_mask, is_masked)
        is_replaced = (corrupted_ids != input_ids).flatten()
        candidates = torch.multinomial(logits.flatten(0, 1).float().softmax(-1), self.setup.candidates, True)
        candidates[:, 0] = self.setup.vocabulary.nota
        candidates[:, 1] = input_ids.flatten().where(is_replaced, candidates[:, 1])
        vectors = self.head(
            self.main(corrupted_ids, attention_mask=attention_mask).last_hidden_state
        ).flatten(0, 1)
        scores = (self.main.get_input_embeddings()(candidates) * vectors[:, None]).sum(-1)
        return mlm_loss + 20 * F.cross_entropy(
            scores.float(), is_replaced.long().where(attention_mask.flatten(), IGNORE_INDEX)
        )


PEER_CLASSES = {"roberta": MaskedLM, "electra": Electra, "mcbert": McBert}


def _compile_network(network: nn.Module) -> None:
    """Compile `network` in place: its embeddings, its head and loss, and one graph shared by all layers."""
    torch.compiler.config.recompile_limit = 64
    network.compile(dynamic=False)
    for encoder in (module for module in network.modules() if hasattr(module, "layer")):
        encoder.forward = torch.compiler.disable(encoder.forward)
        for layer in encoder.layer:
            layer.compile(dynamic=False)


class PeerTrainer:
    """A train step with autocast, fp16 loss scaling, fused AdamW and the plan's learning-rate schedule."""

    def __init__(
        self, plan: PretrainPlan, device: torch.device, dtype: torch.dtype, should_compile: bool
    ) -> None:
        self.plan, self.device, self.dtype = plan, device, dtype
        torch.manual_seed(plan.seed)
        self.model = PEER_CLASSES[plan.settings.objective](plan.setup).to(device).train()
        if should_compile:
            for network in self.model.children():
                _compile_network(network)
        parameter_groups = [
            {
                "params": [
                    parameter for parameter in self.model.parameters() if (parameter.ndim > 1) == is_decayed
                ],
                "weight_decay": weight_decay,
            }
            for is_decayed, weight_decay in ((True, plan.settings.weight_decay), (False, 0.0))
        ]
        self.optimizer = torch.optim.AdamW(parameter_groups, betas=(0.9, 0.98), eps=1e-6, fused=True)
        self.scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)

    def train_batch(self, batch: PretrainBatch, step: int, micro_batch_size: int) -> Tensor:
        """Run optimizer step `step` on `batch`, and return the mean loss of its micro-batches."""
        micro_batches, total_loss = batch.to(self.device).split_rows(micro_batch_size), 0
        for micro_batch in micro_batches:
            with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
                loss = self.model(micro_batch.ids, micro_batch.real, micro_batch.chosen) / len(micro_batches)
            self.scaler.scale(loss).backward()
            total_loss += loss.detach()
        for parameter_group in self.optimizer.param_groups:
            parameter_group["lr"] = self.plan.get_learning_rate(step)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return total_loss
