# SPDX-License-Identifier: MIT
"""safetensors.torch's calls, through gmm."""
