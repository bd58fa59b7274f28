# SPDX-License-Identifier: GPL-2.0
from programs import data, demo, device, gmm  # noqa: F401
from sample_model import model  # noqa: F401
