# SPDX-License-Identifier: GPL-2.0
"""Has transformers load each directory as bf16, and leaves its logits and a report in OUT.

Usage: transformers_client.py OUT FOLDER...
"""

import json
import sys
import zlib
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

out, *folders = map(Path, sys.argv[1:])
for number, folder in enumerate(folders):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, use_safetensors=True, output_loading_info=True
    )
    tokens = torch.linspace(0, model.config.vocab_size - 1, 16).long()
    with torch.inference_mode():
        logits = model(tokens[None]).logits
    assert logits.dtype == torch.bfloat16
    np.save(out / f"{number}.npy", logits.float().numpy())

    # A few tokens do not reach every weight.
    report = {key: sorted(names) for key, names in report.items()}
    report["weights"] = {
        name: zlib.crc32(weight.contiguous().view(torch.int16).numpy())
        for name, weight in model.state_dict().items()
    }
    (out / f"{number}.json").write_text(json.dumps(report))
