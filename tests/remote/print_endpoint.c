// SPDX-License-Identifier: GPL-2.0
/* Prints the URL at which an object would be requested, or why there is none. */
#include <stdio.h>

#include <libgmm.h>

#include "io/endpoint.h"

int main(int argc, char **argv)
{
	struct endpoint endpoint;

	if (argc != 2)
		return 2;
	puts(endpoint_init(&endpoint, argv[1]) ? gmm_last_error() : endpoint.url);
	endpoint_release(&endpoint);
	return 0;
}
