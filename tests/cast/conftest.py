# SPDX-License-Identifier: GPL-2.0
from programs import data, device  # noqa: F401
