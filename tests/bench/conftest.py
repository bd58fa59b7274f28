# SPDX-License-Identifier: GPL-2.0
from programs import device, gmm  # noqa: F401
