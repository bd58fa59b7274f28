# SPDX-License-Identifier: GPL-2.0
import sys

from programs import TOP, device, gmm  # noqa: F401

sys.path.append(str(TOP / "tools/bench"))
