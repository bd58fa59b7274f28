# SPDX-License-Identifier: GPL-2.0
from programs import data, demo, device  # noqa: F401
