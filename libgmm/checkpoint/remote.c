// SPDX-License-Identifier: MIT
#include "checkpoint/remote.h"

bool remote_is_url(const char *path)
{
	return false;
}

int remote_locate(const char *url, const char *variant, char **out)
{
	return -EOPNOTSUPP;
}

int remote_open(const char *url, struct gmm_checkpoint **out)
{
	return -EOPNOTSUPP;
}
