# SPDX-License-Identifier: GPL-2.0
"""Prints, as JSON, the token ids of a text and those that transformers puts after them.

Usage: gpt2_client.py FOLDER COUNT TEXT
"""

import json
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

folder, count, text = sys.argv[1:]
torch.set_num_threads(1)
model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_safetensors=True)
inputs = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
prompt = inputs.input_ids[0].tolist()

# The example does not stop at the end of a text.
model.generation_config.eos_token_id = None
tokens = model.generate(**inputs, do_sample=False, max_new_tokens=int(count))[0].tolist()
json.dump([prompt, tokens[len(prompt) :]], sys.stdout)
