# SPDX-License-Identifier: MIT
__version__ = "1.1.0"
