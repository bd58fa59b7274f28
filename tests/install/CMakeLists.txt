# SPDX-License-Identifier: GPL-2.0
# A user's project. tests/install/run copies it and the demo's sources out of the tree.
cmake_minimum_required(VERSION 3.19)
project(app C)

find_package(libgmm ${WANTED} REQUIRED)
file(GLOB sources *.c)
add_executable(demo ${sources})
target_link_libraries(demo libgmm::libgmm)
