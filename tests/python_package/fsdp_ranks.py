# SPDX-License-Identifier: GPL-2.0
"""One of the two gloo ranks of test_fsdp.py: fsdp_ranks.py RANK DIRECTORY.

Rank 0 saves the weights and the losses that each run ends with.
"""

import sys
from pathlib import Path

import ranks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from libgmm.torch.distributed import StorageReader, StorageWriter, convert_to_pytorch
from torch.distributed.checkpoint.state_dict import (
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DeviceMesh, Shard

SAVED_AT, STEPS = 2, 4


def tokens(seed):
    return torch.randint(101, (2, 8), generator=torch.Generator().manual_seed(seed))


class Run:
    def __init__(self, seed, mesh, by_columns=False):
        torch.manual_seed(seed)
        config = transformers.LlamaConfig(
            vocab_size=101,
            hidden_size=16,
            intermediate_size=40,
            num_hidden_layers=2,
            num_attention_heads=2,
            tie_word_embeddings=True,
        )
        self.model = transformers.LlamaForCausalLM(config)
        placement = (lambda weight: Shard(weight.ndim - 1)) if by_columns else None
        for module in *self.model.model.layers, self.model:
            fully_shard(module, mesh=mesh, shard_placement_fn=placement)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01 * seed)
        self.step = 0

    def train(self, until):
        losses = []
        for self.step in range(self.step + 1, until + 1):  # noqa: B020
            batch = tokens(2 * self.step + dist.get_rank())
            loss = self.model(batch, labels=batch).loss
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    def state(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "step": self.step}

    def resume(self, reader):
        dcp.load(state := self.state(), storage_reader=reader)
        model, optimizer, self.step = state["model"], state["optimizer"], state["step"]
        set_state_dict(
            self.model, self.optimizer, model_state_dict=model, optim_state_dict=optimizer
        )
        return self

    def finish(self, until=STEPS):
        losses, weights = self.train(until), get_model_state_dict(self.model)
        return {"losses": losses, "weights": {k: v.full_tensor() for k, v in weights.items()}}


def main(rank, directory):
    ranks.join(rank, directory)
    mesh, results = DeviceMesh("cpu", [0, 1]), {}

    first = Run(1, mesh)
    first.train(SAVED_AT)
    dcp.save(first.state(), storage_writer=dcp.FileSystemWriter(directory / "theirs"))
    results["uninterrupted"] = first.finish()
    with torch.no_grad():
        results["logits"] = first.model(tokens(0)).logits

    theirs = StorageReader(directory / "theirs")
    results["by rows"] = Run(2, mesh).resume(theirs).finish()
    run = Run(3, mesh, by_columns=True).resume(theirs)
    dcp.save(run.state(), storage_writer=StorageWriter(directory / "ours"))
    results["by columns"] = run.finish()
    dcp.save(run.state(), storage_writer=StorageWriter(directory / "final"))

    if not rank:
        convert_to_pytorch(directory / "ours", directory / "back")
        run.model.config.save_pretrained(directory / "final")
        plain = transformers.LlamaForCausalLM(run.model.config)
        plain.load_state_dict(results["uninterrupted"]["weights"])
        plain.save_pretrained(directory / "pretrained", max_shard_size="10KB")
    dist.barrier()
    results["back"] = Run(4, mesh).resume(dcp.FileSystemReader(directory / "back")).finish()

    run = Run(5, mesh)
    state = {"model": get_model_state_dict(run.model)}
    dcp.load(state, storage_reader=StorageReader(directory / "pretrained", key="model"))
    set_model_state_dict(run.model, state["model"])
    results["pretrained"] = run.finish(0)

    if not rank:
        torch.save(results, directory / "results")
    ranks.leave(rank, directory)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
