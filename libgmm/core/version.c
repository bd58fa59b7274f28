// SPDX-License-Identifier: MIT
#include <libgmm/version.h>

#define TEXT(major, minor, patch) #major "." #minor "." #patch
#define RELEASE(major, minor, patch) TEXT(major, minor, patch)

const char *gmm_version(void)
{
	return RELEASE(GMM_VERSION_MAJOR, GMM_VERSION_MINOR, GMM_VERSION_PATCH);
}
