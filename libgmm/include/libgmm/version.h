/* SPDX-License-Identifier: MIT */
#ifndef LIBGMM_VERSION_H
#define LIBGMM_VERSION_H

#ifdef __cplusplus
extern "C" {
#endif

/* The release that these headers belong to. */
#define GMM_VERSION_MAJOR 1
#define GMM_VERSION_MINOR 1
#define GMM_VERSION_PATCH 0

/**
 * gmm_version() - get the release of the running library
 *
 * A program works with the release that it was built for, and with every later one.
 *
 * Return: "MAJOR.MINOR.PATCH".
 */
const char *gmm_version(void);

#ifdef __cplusplus
}
#endif

#endif /* LIBGMM_VERSION_H */
