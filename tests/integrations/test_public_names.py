# SPDX-License-Identifier: GPL-2.0
"""What programs may rely on."""

from pathlib import Path

from public_api import INTEGRATIONS, check_surface


def test_the_names_and_their_parameters():
    check_surface(Path(__file__).with_name("surface.txt"), INTEGRATIONS)
