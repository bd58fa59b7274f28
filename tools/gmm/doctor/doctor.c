// SPDX-License-Identifier: MIT
#include <stdlib.h>
#include <string.h>

#include "doctor.h"

static void examine(const struct args *args, json_t *findings)
{
	const char *value = getenv("GMM_DEBUG");
	char *debug = strdup(value ? value : "");
	bool start_driver;

	/* The driver would keep the kernels that it compiles under ~/.nv. */
	setenv("CUDA_CACHE_DISABLE", "1", 1);
	/* A mistake in this fails every context, and is for the last check to find. */
	unsetenv("GMM_DEBUG");

	check_module(findings);
	add_finding(findings, check_memlock());
	add_finding(findings, check_huge_pages());
	start_driver = check_gpus(findings);
	add_finding(findings, check_direct_io(args->operands[0]));
	add_finding(findings, check_shared_cache(SHARED_OPTS(args)));

	if (!debug || setenv("GMM_DEBUG", debug, 1))
		exit(out_of_memory());
	free(debug);
	add_finding(findings, check_context(start_driver));
}

int cmd_doctor(const struct args *args)
{
	json_t *findings = json_array(), *one;
	bool failed = false;
	size_t i;

	examine(args, findings);
	json_array_foreach(findings, i, one) {
		failed |= has_failed(one);
		if (!args->json)
			print_finding(one);
	}
	if (args->json && print_json(json_pack("{s:b, s:O}", "ok", !failed, "checks", findings)))
		failed = true;
	json_decref(findings);
	return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
