# SPDX-License-Identifier: GPL-2.0
"""What is done with each block of code in the manual. One that nothing here covers fails.

text         Output or a format. After a whole C program, it is what that must print.
json, yaml   Parsed.
c            A whole program is run. A fragment has a ":name:", and an EXAMPLE() in c/.
sh, python   Needs a mark below, under its page and the words that it starts with. So does a block
             without a language.

A page's examples run in their order, in a directory of their own with sample_files.py's files.
"""

from dataclasses import dataclass


@dataclass
class Shell:
    """Run by bash, which stops at an error. It must change nothing outside its directory."""

    device: str = "host"  # "cuda" is the double
    needs: str = ""  # a command that may be missing


@dataclass
class Python:
    fixture: str  # in run_python.py


@dataclass
class Skip:
    """Only parsed; as a shell script, unless the page says Python."""

    why: str
    importable: bool = True  # whether this suite's Python has what the example imports


class Text:
    """No code, although the page does not say "text"."""


GPU = Skip("it needs a GPU")
ROOT = Skip("it needs root, and changes the machine")
CONTAINERS = Skip("it needs a container runtime")
SUITES = Skip("it runs other suites")
BUILDS = Skip("it builds in the tree")

MARKS = {
    "README": {
        "scripts/demo": SUITES,
        "make": ROOT,
        "gmm ls": Shell(),
        "from libgmm.torch": Python("drop_in"),
    },
    "checked-graphs": {"import torch": GPU, "cannot replay": Text()},
    "commands": {"gmm ls": Shell(), '{"device"': Text()},
    "contributing": {"scripts/test": SUITES, "make tests": SUITES},
    "distributed": {
        "import torch.distributed": Python("distributed"),
        "gmm verify": Skip("tests/python_package exports a checkpoint of two ranks"),
    },
    "enable": {"import libgmm": Skip("it downloads a model")},
    "engines": {
        "import torch\nfrom libgmm.torch import load_into": Python("fused"),
        "from libgmm.torch import stream_tensors": Python("streamed"),
        "import torch.distributed": Python("group"),
        "import libgmm": Python("verified"),
    },
    "gpu": {
        "scripts/on-double": SUITES,
        "scripts/gpu-check --report": GPU,
        "scripts/gpu-check --bundle": GPU,
        "make conformance": Skip("it needs a GPU's report"),
        "mkdir -p tests": Skip("it needs a GPU's report"),
    },
    "graphs": {"build/examples/gpt2": Shell()},
    "hosts": {
        "gmm doctor --json": Skip("it needs gmm.ko"),
        "podman run": CONTAINERS,
        "mkdir -m 700": CONTAINERS,
        "sudo mokutil": ROOT,
        "openssl req": ROOT,
    },
    "importing": {
        "python libgmm/examples/decode.py": Skip("the suite decode runs it"),
        "LD_PRELOAD=": GPU,
        "from libgmm.torch import cudagraphs": GPU,
        "try:": GPU,
        "make cublas-example": GPU,
    },
    "installing": {
        "sudo ": ROOT,
        "cc ": Skip("tests/install builds against an installation"),
        "find_package": Text(),
        "make O=": BUILDS,
    },
    "man/gmm": {
        "gmm convert": Shell("cuda"),
        "gmm graph show": Shell(needs="dot"),
        "gmm graph replay": Shell("cuda"),
    },
    "man/gmmstat": {
        "gmmstat --pid": Skip("it watches one process for ten seconds"),
    },
    "module": {
        "make -C": ROOT,
        "sudo perf": ROOT,
        "make kmod-tests": SUITES,
        "make kselftest": ROOT,
    },
    "formats": {'{"lm_head.weight"': Text()},
    "monitoring": {
        "$ gmmstat": Text(),
        "cd /var/lib": ROOT,
    },
    "python": {
        "import torch\nfrom libgmm.torch import load_file, save": Python("round_trip"),
        "import torch\nfrom libgmm.torch import safe_open": Python("sliced"),
        "import torch\nfrom libgmm.torch import load_file, safe_open": Python("mapped"),
        "pip install": Skip("tests/python_package installs the package"),
        "import libgmm": Python("training"),
        "import dataclasses": Python("registered"),
        "from libgmm import load": Skip("tests/python_package shows the progress"),
    },
    "pytorch": {
        "import torch\nfrom libgmm.torch.graphs": Python("graph"),
        "cannot launch": Text(),
        "import torch\nfrom libgmm.torch.casts": Python("cast"),
        "import torch\nfrom libgmm.torch import memory": GPU,
        "from libgmm.torch.distributed": Python("slices"),
    },
    "shared-cache": {"gmm cache add --device": GPU},
    "sleep": {"arena.sleep()": GPU},
    "vllm": {"vllm serve": GPU, "llm.start_weight_update()": Skip("tests/vllm/serve runs it")},
    "watch": {"gmm watch": GPU},
    "training": {
        "import lightning": Skip("tests/integrations trains with it", importable=False),
        "from libgmm.transformers": Skip("tests/integrations trains with it"),
    },
    "traces": {"gmm trace stats": Shell(), "GMM_TRACE=": Shell()},
}
