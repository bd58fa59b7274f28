# SPDX-License-Identifier: GPL-2.0
"""A small run of the Hugging Face Trainer, with dropout, shuffling and tied weights."""

import os

import peft
import torch
import transformers
from libgmm.transformers import Trainer
from training_faults import assert_same

TOKENS = torch.randint(64, (12, 8), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Embedding(64, 64), torch.nn.Dropout())

    def forward(self, input_ids, labels):
        return {"loss": torch.nn.functional.cross_entropy(self.net(input_ids).mT, labels)}


def gpt():
    sizes = dict(vocab_size=64, n_positions=8, n_embd=32, n_layer=1, n_head=2)
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.GPT2LMHeadModel(config)


def lora():
    return peft.get_peft_model(gpt(), peft.LoraConfig(lora_dropout=0.5, fan_in_fan_out=True))


class At(transformers.TrainerCallback):
    """Calls a function before the step that follows each given number of steps."""

    def __init__(self, actions):
        self.actions = actions

    def on_step_begin(self, args, state, control, **_):
        self.actions.get(state.global_step, lambda: None)()


def trainer_for(directory, *callbacks, cls=Trainer, model=gpt, losses=None, **arguments):
    """`losses` is what the evaluations report in turn."""
    settings = dict(max_steps=8, save_steps=2, per_device_train_batch_size=2, learning_rate=0.01)
    settings |= dict(use_cpu=True, report_to="none", disable_tqdm=True)
    metrics = None
    if losses:
        settings |= dict(eval_strategy="steps", eval_steps=2, load_best_model_at_end=True)
        settings |= dict(metric_for_best_model="my_loss")

        def metrics(_):
            return {"my_loss": losses[trainer.state.global_step // 2 - 1]}

    torch.manual_seed(0)
    trainer = cls(
        model(),
        transformers.TrainingArguments(str(directory), **settings | arguments),
        train_dataset=DATA,
        eval_dataset=DATA[:2],
        callbacks=list(callbacks),
        compute_metrics=metrics,
    )
    return trainer


def train(directory, *callbacks, resume=None, **arguments):
    trainer = trainer_for(directory, *callbacks, **arguments)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def state_of(trainer):
    return trainer.model.state_dict(), trainer.optimizer.state_dict()["state"]


def one_of_two_ranks(rank, directory):
    sizes = dict(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")
    os.environ.update(sizes, RANK=str(rank), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(MASTER_ADDR="127.0.0.1")
    torch.set_num_threads(1)
    store = f"file://{directory}/store"
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
    settings = dict(losses=[3, 2, 2.5, 1], ddp_backend="gloo")
    whole = train(directory / "whole", **settings)
    assert whole.args.world_size == 2
    resumed = train(directory / "resumed", resume=f"{directory}/whole/checkpoint-4", **settings)
    assert_same(state_of(resumed), state_of(whole))
    assert resumed.state.best_model_checkpoint == f"{directory}/resumed/checkpoint-8"
