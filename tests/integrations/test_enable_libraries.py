# SPDX-License-Identifier: GPL-2.0
"""Small models of each library load, train, save and resume alike with libgmm.enable() and without.

A case writes a directory, and returns a function that computes a tensor from what is in there.
"""

import tempfile
import traceback

import accelerate
import diffusers
import huggingface_hub
import peft
import pytest
import torch
import transformers
from safetensors import _safetensors_rust as reference

import libgmm

TOKENS = torch.arange(12).view(2, 6)
Llama, UNet = transformers.LlamaForCausalLM, diffusers.UNet2DModel
CASES = []


def case(function):
    CASES.append(function)
    return function


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 64}
    layers = {"num_hidden_layers": 2, "num_attention_heads": 2}
    return Llama(transformers.LlamaConfig(**sizes, **layers, tie_word_embeddings=True))


def logits(model):
    return model.eval()(TOKENS).logits


def unet():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    return UNet(8, block_out_channels=[8], layers_per_block=1, norm_num_groups=4, **blocks)


def denoised(model):
    return model(torch.linspace(0, 1, 192).view(1, 3, 8, 8), 1).sample


def train(model, output=logits, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 0.01)
    output(model).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    return model


def scratch(folder):
    return tempfile.mkdtemp(dir=folder.parent)


def on_disk(model):
    assert any(parameter.is_meta for parameter in model.parameters())
    return model


OFFLOAD = {
    **dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu"),
    **dict.fromkeys(["model.layers.0", "model.layers.1"], "disk"),
}


@case
def transformers_shards_ties_and_a_save_over_the_source(folder):
    llama().save_pretrained(folder, max_shard_size="10KB")
    model = Llama.from_pretrained(folder)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    untrained = Llama.from_pretrained(folder)
    before = logits(untrained)
    train(model).save_pretrained(folder, max_shard_size="8KB")
    assert logits(untrained).equal(before) and not logits(model).equal(before)
    assert logits(Llama.from_pretrained(folder)).equal(logits(model))
    return lambda: logits(Llama.from_pretrained(folder))


@case
def transformers_variant_and_cast(folder):
    llama().half().save_pretrained(folder, variant="fp16", max_shard_size="5KB")
    return lambda: logits(Llama.from_pretrained(folder, variant="fp16", dtype=torch.float32))


@case
def transformers_without_mmap(folder):
    llama().save_pretrained(folder)
    return lambda: logits(Llama.from_pretrained(folder, disable_mmap=True))


@case
def transformers_disk_offload(folder):
    def load(source):
        options = {"device_map": OFFLOAD, "offload_folder": scratch(folder)}
        return on_disk(Llama.from_pretrained(source, **options))

    llama().save_pretrained(first := scratch(folder), max_shard_size="10KB")
    load(first).save_pretrained(folder)
    return lambda: logits(load(folder))


@case
def transformers_trainer_resumes(folder):
    def run(output, resume=None):
        quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True}
        arguments = transformers.TrainingArguments(output, max_steps=3, save_steps=2, **quiet)
        data = [{"input_ids": row, "labels": row} for row in TOKENS]
        trainer = transformers.Trainer(llama(), arguments, train_dataset=data)
        trainer.train(resume)
        return logits(trainer.model)

    def resumed():
        return run(scratch(folder), str(folder / "checkpoint-2"))

    assert run(folder).equal(resumed())
    return resumed


@case
def peft_lora(folder):
    llama().save_pretrained(base := scratch(folder))
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"])
    train(peft.get_peft_model(Llama.from_pretrained(base), config)).save_pretrained(folder)
    again = peft.PeftModel.from_pretrained(Llama.from_pretrained(base), folder, is_trainable=True)
    train(again).save_pretrained(folder)

    def load():
        merged = peft.PeftModel.from_pretrained(Llama.from_pretrained(base), folder)
        direct = Llama.from_pretrained(base)
        direct.load_adapter(str(folder))
        return torch.stack([logits(merged.merge_and_unload()), logits(direct)])

    return load


@case
def peft_lora_on_an_offloaded_model(folder):
    """peft rewrites the model's files, and passes their metadata on."""
    model = llama()
    model.save_pretrained(base := scratch(folder))
    train(peft.get_peft_model(model, peft.LoraConfig(r=2))).save_pretrained(folder)

    def load():
        options = {"offload_folder": scratch(folder)}
        offloaded = on_disk(Llama.from_pretrained(base, device_map=OFFLOAD, **options))
        options["device_map"] = {f"base_model.model.{name}": to for name, to in OFFLOAD.items()}
        return logits(on_disk(peft.PeftModel.from_pretrained(offloaded, folder, **options)))

    return load


@case
def diffusers_shards_variant_and_a_save_over_the_source(folder):
    options = {"variant": "ema", "max_shard_size": "10KB"}
    unet().save_pretrained(folder, **options)
    train(UNet.from_pretrained(folder, variant="ema"), denoised).save_pretrained(folder, **options)
    return lambda: denoised(UNet.from_pretrained(folder, variant="ema"))


@case
def diffusers_pipeline_without_mmap(folder):
    diffusers.DDPMPipeline(unet(), diffusers.DDPMScheduler()).save_pretrained(folder)

    def load():
        pipeline = diffusers.DDPMPipeline.from_pretrained(folder, disable_mmap=True)
        images = pipeline(generator=torch.manual_seed(0), num_inference_steps=2, output_type="np")
        return torch.from_numpy(images.images)

    return load


@case
def diffusers_lora(folder):
    def network():
        torch.manual_seed(1)
        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
        sizes = {"norm_num_groups": 4, "cross_attention_dim": 4, "attention_head_dim": 2}
        return diffusers.UNet2DConditionModel(8, block_out_channels=[8], **blocks, **sizes)

    def output(model):
        text = torch.linspace(0, 1, 8).view(1, 2, 4)
        return model(torch.linspace(0, 1, 256).view(1, 4, 8, 8), 1, text).sample

    model = network()
    model.add_adapter(peft.LoraConfig(r=2, lora_alpha=6, target_modules=["to_q", "to_v"]))
    train(model, output).save_lora_adapter(folder)

    def load():
        fresh = network()
        fresh.load_lora_adapter(folder, weight_name="pytorch_lora_weights.safetensors", prefix=None)
        return output(fresh)

    assert load().equal(output(model))
    return load


@case
def diffusers_disk_offload(folder):
    model = unet()
    model.enable_group_offload(
        torch.device("cpu"), offload_type="leaf_level", offload_to_disk_path=str(folder)
    )
    return torch.no_grad()(lambda: denoised(model))


@case
def accelerate_state_resumes(folder):
    def prepared():
        accelerator, model = accelerate.Accelerator(cpu=True), llama()
        return accelerator, *accelerator.prepare(model, torch.optim.AdamW(model.parameters()))

    def resumed():
        accelerator, model, optimizer = prepared()
        accelerator.load_state(folder, strict=False)  # accelerate leaves a tie out
        return logits(train(model, logits, optimizer))

    accelerator, model, optimizer = prepared()
    train(model, logits, optimizer)
    accelerator.save_state(folder)
    assert logits(train(model, logits, optimizer)).equal(resumed())
    return resumed


@case
def accelerate_shards_and_disk_offload(folder):
    accelerate.Accelerator(cpu=True).save_model(llama(), folder, max_shard_size="10KB")

    def load():
        with accelerate.init_empty_weights():
            model = llama()
        model.tie_weights()
        options = {"device_map": OFFLOAD, "offload_folder": scratch(folder)}
        return logits(on_disk(accelerate.load_checkpoint_and_dispatch(model, folder, **options)))

    return load


class Tied(torch.nn.Module, huggingface_hub.PyTorchModelHubMixin):
    def __init__(self, width: int = 6):
        super().__init__()
        self.first, self.second = torch.nn.Linear(width, width), torch.nn.Linear(width, width)
        self.second.weight = self.first.weight

    def forward(self):
        return self.second(self.first(TOKENS.float()))


@case
def hub_mixin(folder):
    Tied().save_pretrained(folder)
    train(Tied.from_pretrained(folder), Tied.forward).save_pretrained(folder)
    return lambda: Tied.from_pretrained(folder)()


@case
def hub_shards(folder):
    huggingface_hub.save_torch_model(llama(), folder, max_shard_size="10KB")

    def load():
        huggingface_hub.load_torch_model(model := llama(), folder)
        return logits(model)

    return load


def written(make, folder):
    folder.mkdir()
    torch.manual_seed(0)
    return make(folder)


def contents(folder):
    """What the reference finds in each file, and the other files' names."""

    def read(path):
        with reference.safe_open(path, "pt") as file:
            return {name: (t.dtype, t.tolist()) for name, t in file.get_tensors().items()}

    return {
        path.relative_to(folder): path.suffix == ".safetensors" and read(path)
        for path in folder.rglob("*")
    }


@pytest.mark.parametrize("make", CASES, ids=lambda make: make.__name__)
def test_results_are_unchanged_and_come_through_gmm(tmp_path, monkeypatch, make):
    monkeypatch.chdir(tmp_path)  # peft writes its offloaded files under the working directory
    stock, ours = tmp_path / "stock", tmp_path / "ours"
    expected = written(make, stock)()
    with libgmm.enable():
        load = written(make, ours)
        assert load().equal(expected)
    assert load().equal(expected)
    assert contents(ours) == contents(stock)

    files = list(ours.rglob("*.safetensors"))
    assert files and all(map(libgmm.verify, files))
    for path in files:
        data = path.read_bytes()
        path.unlink()
        path.write_bytes(data[:-2] + bytes([data[-2] ^ 1]) + data[-1:])
    load()
    with libgmm.enable(), pytest.raises(Exception) as raised:  # noqa: B017
        load()
    assert "does not match its checksum" in "".join(traceback.format_exception(raised.value))


def test_libraries_that_are_imported_later(python):
    python("""
        import libgmm
        libgmm.enable()
        import accelerate.utils.offload, diffusers.loaders.ip_adapter, peft.peft_model
        import pytest, safetensors, torch, transformers.modeling_utils

        def modules_of_safe_open():
            users = accelerate.utils.offload, diffusers.loaders.ip_adapter, peft.peft_model
            users += transformers.modeling_utils, safetensors.torch
            return {user.safe_open.__module__.split(".")[0] for user in users}

        assert modules_of_safe_open() == {"libgmm"}
        config = transformers.GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1)
        transformers.GPT2Model(config).save_pretrained(".")
        with open("model.safetensors", "r+b") as file:
            file.seek(-4, 2)
            file.write(bytes(4))
        with pytest.raises(safetensors.SafetensorError, match="checksum"):
            transformers.AutoModel.from_pretrained(".")
        libgmm.disable()
        assert "libgmm" not in modules_of_safe_open()
        transformers.AutoModel.from_pretrained(".")
    """)
