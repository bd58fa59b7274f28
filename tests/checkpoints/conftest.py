# SPDX-License-Identifier: GPL-2.0
from programs import data, device, gmm  # noqa: F401
