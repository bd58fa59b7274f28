# SPDX-License-Identifier: MIT
"""What enable() puts in the place of the compiled functions of safetensors, the reference.

Their callers were written for the reference. So these keep its view of a file and its exceptions,
and leave out what else gmm accepts: directories, indexes, URLs and files of torch.save.
"""
